"""A text as words and the space between them, and how far a copy has moved from it."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rapidfuzz.distance import Levenshtein

_WORDS = re.compile(r"(\S+)")
# The distance takes quadratic time, so a text of more pieces is compared block by block.
BLOCK = 4000


class Example:
    """An original text, and what a dimension works out about it once for all degrees.

    Attributes:
        text: The whole text.
        words: Its words, split at white space.
        cores: Each word without its attached punctuation; empty where that is all it has.
        positions: The indexes of the words that the dimension can change.
        prepared: Whatever the dimension's `prepare` keeps for later.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        # Space and words in turn, starting and ending with space that may be empty.
        self.pieces: list[str] = _WORDS.split(text)
        self.words = self.pieces[1::2]
        self.characters = len(text.strip())
        self.parts = [_split_word(word) for word in self.words]
        self.cores = [core for _, core, _ in self.parts]
        self.positions = [position for position, core in enumerate(self.cores) if core]
        self.prepared: Any = None

    def core_of_characters(self) -> dict[int, tuple[int, int]]:
        """For each place in the text that is inside a core, where that core starts and ends."""
        cores: dict[int, tuple[int, int]] = {}
        starts = list(accumulate(map(len, self.pieces)))[::2]
        for start, (lead, core, _) in zip(starts, self.parts, strict=False):
            span = (start + len(lead), start + len(lead) + len(core))
            cores |= dict.fromkeys(range(*span), span)
        return cores


def _split_word(word: str) -> tuple[str, str, str]:
    """Leading punctuation, the core, and trailing punctuation."""
    if word.isalnum():
        return "", word, ""
    inner = [place for place, character in enumerate(word) if character.isalnum()]
    if not inner:
        return word, "", ""
    end = inner[-1] + 1
    while end < len(word) and unicodedata.category(word[end]).startswith("M"):
        end += 1
    return word[: inner[0]], word[inner[0] : end], word[end:]


def with_capitals_of(model: str, word: str) -> str:
    if len(model) > 1 and model.isupper():
        return word.upper()
    return word[:1].upper() + word[1:] if model[:1].isupper() else word


def budget_of(degree: float, size: int) -> int:
    # Rounded first, since 0.1 * 30 is a little over 3.
    return math.ceil(round(degree * size, 9))


def distance(before: Sequence[str], after: Sequence[str]) -> int:
    """The case-blind Levenshtein distance of two texts, given as pieces that correspond."""
    return sum(
        Levenshtein.distance(
            "".join(before[start : start + BLOCK]).lower(),
            "".join(after[start : start + BLOCK]).lower(),
        )
        for start in range(0, len(before), BLOCK)
    )
