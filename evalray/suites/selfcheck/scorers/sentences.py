"""Cutting text into sentences and words, with spaCy's rules for English."""

import re
import threading
from functools import cache
from itertools import chain, pairwise
from typing import Any

from evalray.extras import require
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


def require_spacy() -> None:
    require("selfcheck", "spacy")


def split_sentences(text: str) -> list[str]:
    """Each is a stripped stretch of the text. A heading or a list's item ends at its line."""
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
