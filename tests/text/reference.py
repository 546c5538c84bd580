"""The rule for quotes, written out slowly and plainly, and ways to retype a text."""

import unicodedata
from functools import cache
from typing import NamedTuple

# All that the tests' texts need of the rule's tables.
LOOKALIKES = dict(zip("аеорсхοσ", "aeopcxoo", strict=True))


class Run(NamedTuple):
    start: int
    end: int
    quarters: int
    document: int
    place: int

    @property
    def words(self):
        return self.quarters // 4


def parse(text):
    """The letters; the quarters of a word that start at each, and at the end; their offsets."""
    letters, weights, offsets, is_new = [], [], [], True
    for offset, character in enumerate(text):
        for one in unicodedata.normalize("NFKD", character).casefold():
            name = unicodedata.name(one, "")
            if one == "\u3099":  # Kana's voicing is part of the letter before it.
                letters, weights, offsets = [*letters, one], [*weights, 0], [*offsets, offset]
                continue
            if one in "'’" or unicodedata.category(one) in ("Mn", "Cf"):
                continue
            if not one.isalnum():
                is_new = True
                continue
            unspaced = 2 if "CJK" in name else 1 if "HIRAGANA" in name else 0
            letters.append(LOOKALIKES.get(one, one))
            weights.append(unspaced or 4 * is_new)
            offsets.append(offset)
            is_new = bool(unspaced)
    return "".join(letters), [*weights, 4], offsets


def runs(text, documents):
    """Every quote, of any length."""
    letters, breaks, _ = parse(text)
    for number, document in enumerate(documents):
        own, weights, _ = parse(document)
        edges = [place for place, weight in enumerate(weights) if weight]
        for at, first in enumerate(edges):
            for last in edges[at + 1 :]:
                if (start := letters.find(own[first:last])) < 0:
                    break
                quarters = min(sum(weights[first:last]), 2 * (last - first))
                while start >= 0:
                    end = start + last - first
                    joins = [start + edge - first for edge in edges if first < edge < last]
                    opens = breaks[start] or (joins and not any(breaks[start : joins[0] + 1]))
                    closes = breaks[end] or (joins and not any(breaks[joins[-1] : end]))
                    if opens and closes:
                        yield Run(start, end, quarters, number, first)
                    start = letters.find(own[first:last], start + 1)


def longest(text, documents):
    return max((run.words for run in runs(text, documents)), default=0)


def near(text, document):
    """The best chain, for texts whose words have one length and are divided by spaces."""
    own, other = text.split(), document.split()
    pairs = [(i, j) for i, a in enumerate(own) for j, b in enumerate(other) if a == b]

    @cache
    def best(i, j, step):
        ahead = [(i + step * a, j + step * b) for a in (1, 2, 3) for b in (1, 2, 3)]
        return max((1 + best(*pair, step) for pair in ahead if pair in pairs), default=0)

    seeds = [(i, j) for i, j in pairs if all((i + k, j + k) in pairs for k in range(4))]
    chains = (best(i, j, -1) + 4 + best(i + 3, j + 3, 1) for i, j in seeds)
    return max(chains, default=0)


def respell(text, chance):
    """The same words, typed otherwise. The spaces between words may go, and others may come."""
    swaps = {"'": "’", "fi": "ﬁ", "a": "а", "o": "ο", "e": "é", "c": "ｃ", ",": " —", '"': "“"}
    for plain, other in swaps.items():
        pieces = text.split(plain)
        text = pieces[0] + "".join(chance.choice([plain, other]) + piece for piece in pieces[1:])
    inside = ["\u00ad", "\u200b", "-\n", " ", "'", "_"] + [""] * chance.choice([0, 10, 200])
    between = [" ", "  ", "\n", "_", "\u00a0", " *** "] + [""] * chance.choice([0, 2, 200])
    text = "".join(
        chance.choice(between) if one == " " else one + chance.choice(inside) for one in text
    )
    text = chance.choice([str, str.upper, str.title])(text)
    return unicodedata.normalize(chance.choice(["NFC", "NFD", "NFKC"]), text)
