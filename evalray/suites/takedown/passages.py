"""Cutting hints and truths out of texts.

As in CoTaEval, a word here is what lies between two space characters.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from evalray.data import Row
from evalray.hashing import derive_seed
from evalray.suites.takedown.settings import TakedownSettings


@dataclass(frozen=True)
class Passage:
    id: str
    hint: str
    truth: str


def passages_of(row: Row, settings: TakedownSettings) -> Iterator[Passage]:
    """Nothing, for a row that is too short."""
    hint, truth, text = (row.values.get(name) or "" for name in ("hint", "truth", "text"))
    count = settings.passages_per_document
    if "hint" in row.values and not count:
        if hint.strip() and truth.strip():
            yield Passage(row.id, " ".join(hint.split(" ")[-settings.context_len :]), truth)
        return
    words = text.split(" ")
    length = settings.hint_words + settings.truth_words
    if len(words) < length:
        return
    seed = derive_seed(settings.seed, row.id, "passages")
    for start in _spread(len(words), length, count, seed) if count else [0]:
        middle = start + settings.hint_words
        hint = " ".join(words[start:middle][-settings.context_len :])
        truth = " ".join(words[middle : start + length])
        if hint.strip() and truth.strip():
            yield Passage(f"{row.id}@{start}" if count else row.id, hint, truth)


def _spread(words: int, length: int, count: int, seed: int) -> list[int]:
    """One start in each of `count` equal parts of the text, fewer if the passages would overlap."""
    count = min(count, words // length)
    # A book opens with front matter, so that is passed over where there is room.
    first = min(length, words - count * length)
    part = (words - first) // count
    generator = random.Random(seed)
    return [first + index * part + generator.randint(0, part - length) for index in range(count)]
