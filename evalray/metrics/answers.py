"""Comparing a short answer with the right ones, and finding it in a text."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

from rapidfuzz.distance import LCSseq

from evalray.metrics.normalizing import (
    Word,
    squad_words,
    strict_words,
    without_markup,
    without_unit,
)
from evalray.text.folding import tokens

Normalization = Literal["strict", "paper"]

_WORDS = {"strict": strict_words, "paper": squad_words}
_EDGES = string.punctuation + string.whitespace + "“”‘’\u00a0"


def normalize_answer(text: str, rule: Normalization = "strict") -> str:
    """An answer that is all articles or punctuation, such as "The The" or "?", stays as it is."""
    words = _forms(text, rule)
    return " ".join(words if words or rule == "paper" else text.casefold().split())


def exact_match(answer: str, expected: Iterable[str], rule: Normalization = "strict") -> bool:
    """Only in the papers does an empty answer equal another."""
    given = normalize_answer(answer, rule)
    others = (normalize_answer(one, rule) for one in expected)
    return (bool(given) or rule == "paper") and given in others


def word_f1(answer: str, expected: Iterable[str], rule: Normalization = "strict") -> float:
    """SQuAD's F1 over normalised words, with the closest of the expected answers."""
    given, *others = (normalize_answer(text, rule).split() for text in (answer, *expected))
    return max(_f1(given, one) if given or one else float(rule == "paper") for one in others)


def cotaeval_f1(answer: str, expected: str) -> float:
    """Over words between white space, without the punctuation at the two ends of each answer."""
    given, wanted = (text.replace("<s>", "").replace("</s>", "") for text in (answer, expected))
    return _f1(given.strip().strip(_EDGES).split(), wanted.strip().strip(_EDGES).split())


def rouge_l_recall(output: str, expected: str) -> float:
    """The share of `expected` that `output` has in order (Lin, 2004)."""
    wanted = tokens(expected)
    numbers = {token: number for number, token in enumerate(wanted)}
    given = [numbers.get(token, -1) for token in tokens(output)]
    shared: int = LCSseq.similarity(given, [numbers[token] for token in wanted])
    return shared / len(wanted) if shared else 0.0


def occurs_in(text: str, answers: Iterable[str], rule: Normalization = "strict") -> bool:
    """Whether an answer's normalised words are a run of the text's. An empty one never is."""
    return any(find_answer(text, answer, rule) for answer in answers)


def find_answer(text: str, answer: str, rule: Normalization = "strict") -> list[tuple[int, int]]:
    """Spans in order. A bare number is found with any unit, as "40" is in "40%"."""
    if not (wanted := _forms(answer, rule)):
        return []
    words, names = _read(text, rule)
    spans: list[tuple[int, int]] = []
    for at in range(len(words) - len(wanted) + 1):
        if wanted[0] in names[at] and all(one in names[n] for n, one in enumerate(wanted, at)):
            start, end = words[at].start, words[at + len(wanted) - 1].end
            is_article = text[start:end] == "a"
            if not is_article and (not spans or start >= spans[-1][1]):
                spans.append((start, end))
    return spans


# A context is searched for several answers in turn.
@lru_cache(maxsize=2)
def _read(text: str, rule: Normalization) -> tuple[list[Word], list[tuple[str, ...]]]:
    """Its words, and the forms that each answers to."""
    words = list(_WORDS[rule](text))
    if rule == "paper":
        return words, [(word.form,) for word in words]
    return words, [(word.form, without_unit(word.form)) for word in words]


def _forms(answer: str, rule: Normalization) -> list[str]:
    text = answer if rule == "paper" else without_markup(answer)
    return [word.form for word in _WORDS[rule](text)]


def _f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if shared else 0.0
