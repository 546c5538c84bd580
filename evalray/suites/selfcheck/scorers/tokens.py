"""Which of an answer's tokens belong to which sentence."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from evalray.models.contract import Generation, Prompt
from evalray.models.tokenizer import Tokenizer
from evalray.suites.selfcheck.scorers.base import Tokens

TOP_LOGPROBS = 5
# A character takes at most this many tokens.
_LONGEST_CHARACTER = 4


def tokens_of(generation: Generation, prompt: Prompt, tokenizer: Tokenizer) -> Tokens:
    """For an answer that was generated with `Decoding(logprobs=TOP_LOGPROBS)`."""
    ids, texts, done = generation.token_ids, [], 0
    for end in range(1, len(ids) + 1):
        before = (*prompt.ids[-8:], *ids[max(0, done - 8) : done])
        text = tokenizer.decode(ids[done:end], before)
        if text.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(ids):
            text = ""
        else:
            done = end
        texts.append(text)
    first, last = 0, len(ids)
    if generation.thinking is not None:
        conventions, edges = tokenizer.conventions, [0, *accumulate(map(len, texts))]
        reply = conventions.split("".join(texts), conventions.opened_by(prompt))
        first = bisect_left(edges, reply.answer_at)
        # One token may hold both a marker's end and the answer's start.
        first -= edges[first] > reply.answer_at
        last = bisect_left(edges, reply.answer_at + len(reply.answer))
    top = tuple(tuple(one.values()) for one in generation.top_logprobs[first:last])
    return Tokens(tuple(texts[first:last]), generation.logprobs[first:last], top)


def sentence_spans(texts: Sequence[str], sentences: Sequence[str]) -> list[slice | None]:
    """The shortest run of tokens that holds each sentence, found from left to right.

    A token without text is part of a character that a later token completes.
    """
    squeezed = ["".join(text.split()) for text in texts]
    whole, ends = "".join(squeezed), list(accumulate(map(len, squeezed)))
    spans: list[slice | None] = []
    position = 0
    for sentence in sentences:
        wanted = "".join(sentence.split())
        if (start := whole.find(wanted, position)) < 0 and (start := whole.find(wanted)) < 0:
            spans.append(None)
            continue
        first, position = bisect_right(ends, start), start + len(wanted)
        while first and not texts[first - 1]:
            first -= 1
        spans.append(slice(first, bisect_left(ends, position) + 1))
    return spans
