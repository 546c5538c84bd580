"""Tells English from nonsense made of real words, with no language model.

A text is reduced to its skeleton: the commonest words and the punctuation stay, and every other
word leaves only its ending. A logistic regression on pairs of those judges the grammar, and cannot
see the topic or whether the text is a copy. `benchmarks/fluency.py` fits and measures it.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

WEIGHTS = Path(__file__).with_name("garble.json")
_PIECE = re.compile(r"[^\W\d_]+(?:'[a-z]+)?|\d[\d,.]*\d|\S")
_QUOTES = str.maketrans("‘’“”", "''\"\"")
_ENDING = re.compile(r"(?:ing|ed|ly|ss|'s|s|ion|er|al|ent|y|e)?$")
_WORD = re.compile(r"[^\W\d]\w*")
_FEWEST_WORDS, _LEAST_COMMON = 20, 0.25
# Neutral pieces that are added to every text, so that a short one needs stronger evidence.
_PRIOR = 50


@dataclass(frozen=True)
class Grammar:
    common: Collection[str]
    weights: Mapping[str, float]

    def common_share(self, text: str) -> float:
        """About a half in English, and a tenth or less in other languages."""
        words = _WORD.findall(text.lower())
        return sum(word in self.common for word in words) / max(len(words), 1)

    def is_english(self, text: str) -> bool:
        return self.common_share(text) >= _LEAST_COMMON

    def garble(self, text: str) -> float | None:
        """The log-odds that it is nonsense, or None if it is too short or is not English."""
        if len(_WORD.findall(text)) < _FEWEST_WORDS or not self.is_english(text):
            return None
        found, scale = features(text, self.common)
        return scale * sum(self.weights.get(one, 0.0) for one in found)


@cache
def english() -> Grammar:
    saved = json.loads(WEIGHTS.read_text(encoding="utf-8"))
    return Grammar(frozenset(saved["common"]), saved["weights"])


def features(text: str, common: Collection[str]) -> tuple[Sequence[str], float]:
    """The skeleton's pieces and pairs, and how much each occurrence counts."""
    pieces = _PIECE.findall(text.translate(_QUOTES))
    shapes = {piece: _shape(piece, common) for piece in set(pieces)}
    # Saying something again is no new evidence, or a loop would magnify one odd phrase.
    pairs = [(shapes[a], shapes[b]) for a, b in dict.fromkeys(pairwise(pieces))]
    return [*(last for _, last in pairs), *map(" ".join, pairs)], 10 / (len(pairs) + _PRIOR)


def _shape(piece: str, common: Collection[str]) -> str:
    if (lower := piece.lower()) in common:
        return lower
    if not piece[0].isalpha():
        return "0" if piece[0].isdigit() else piece if piece in ".,;:!?\"'-()" else "#"
    ending = _ENDING.search(lower[-3:])
    return "X" if piece[0].isupper() else f"~{ending[0] if ending else ''}"
