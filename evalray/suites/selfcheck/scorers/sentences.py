"""Cutting text into sentences and words by spaCy's rules, and finding each sentence's tokens."""

import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any

from evalray._util.extras import require
from evalray.models.contract import Generation, Prompt
from evalray.models.tokenizer import Tokenizer
from evalray.suites.selfcheck.scorers.base import Tokens
from evalray.text.lines import blocks

# spaCy keeps every word that it has met, so it is started afresh when it knows this many.
_MOST_WORDS = 50_000
# Scripts that put no space between words, or after a sentence. Each character counts as a word.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff！，：；？])"
)
_UNSPACED_END = re.compile("(?<=[。！？])(?![。！？」』）”’])|(?<=[。！？][」』）”’])")
# spaCy takes quadratic time on a long run without a space.
_LONG_RUN = re.compile(r"\S{200}(?=\S)")
_lock = threading.Lock()

TOP_LOGPROBS = 5
# A character takes at most this many tokens.
_LONGEST_CHARACTER = 4


def require_spacy() -> None:
    """Raise InputError, with the command to install it, if spaCy is missing."""
    require("selfcheck", "spacy")


def split_sentences(text: str) -> list[str]:
    """Cut a text into stripped sentences. A heading or a list's item ends at its line."""
    return [sentence for sentence, _ in sentences_with_words(text)]


def sentences_with_words(text: str, by_line: bool = True) -> list[tuple[str, list[str]]]:
    """Punctuation is a word, and so is white space in a sentence, other than a single blank."""
    found: list[tuple[str, list[str]]] = []
    spans = blocks(text) if by_line else [(0, len(text))]
    for part in chain.from_iterable(_UNSPACED_END.split(text[a:b]) for a, b in spans):
        document = _read(part)
        words = [token.text for token in document]
        starts = [at for at, start in enumerate(_sentencizer().predict([document])[0]) if start]
        for place, start in enumerate(starts):
            # The stars that open a bold sentence are no part of the one before it.
            while start and words[start - 1] == "*" and not document[start - 1].whitespace_:
                starts[place] = start = start - 1
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            while start < end and words[start].isspace():
                start += 1
            while start < end and words[end - 1].isspace():
                end -= 1
            if start < end:
                span = document[start:end]
                found.append((part[span.start_char : span.end_char], _apart(words[start:end])))
    return found


def split_words(sentence: str) -> list[str]:
    return _apart([token.text for token in _read(sentence.strip())])


def _apart(words: list[str]) -> list[str]:
    if all(map(str.isascii, words)):
        return words
    return [piece for word in words for piece in _UNSPACED.split(word) if piece]


def _read(text: str) -> Any:
    with _lock:
        if len(_tokenizer().vocab) > _MOST_WORDS:
            _tokenizer.cache_clear()
        tokenizer = _tokenizer()
        if not (cuts := [run.end() for run in _LONG_RUN.finditer(text)]):
            return tokenizer(text)
        from spacy.tokens import Doc

        parts = [tokenizer(text[start:end]) for start, end in pairwise([0, *cuts, len(text)])]
        return Doc.from_docs(parts, ensure_whitespace=False)


@cache
def _tokenizer() -> Any:
    require_spacy()
    import spacy

    return spacy.blank("en").tokenizer


@cache
def _sentencizer() -> Any:
    from spacy.pipeline import Sentencizer

    return Sentencizer()


def tokens_of(generation: Generation, prompt: Prompt, tokenizer: Tokenizer) -> Tokens:
    """Read the tokens of an answer that was generated with `Decoding(logprobs=TOP_LOGPROBS)`."""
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
