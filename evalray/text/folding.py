"""Folding: what is left of a text when the way that it was typed is taken away."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.resources import files

import regex

# Besides letters and spaces, a spelt text has these signs. The first two open a letter of a script
# without spaces, and their codes are the quarters of a word that it counts for.
QUARTER, HALF, MARK, APOSTROPHE = "\x01", "\x02", "\x03", "'"
WORD = 4

_APOSTROPHES = frozenset("'`´‘’‛′ʹʻʼʽ")
_LIGATURES = str.maketrans({"æ": "ae", "œ": "oe"})
_LOOKALIKES = {
    other: letter
    for letter, others in json.loads((files(__package__) / "lookalikes.json").read_bytes()).items()
    for other in others
}
# The Arabic tatweel only stretches a word.
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Default_Ignorable_Code_Point}\u0640]")
# Marks that writers may leave out. Other scripts spell with theirs, as kana does with its voicing.
_ACCENT = regex.compile(
    r"(?![\u3099\u309a])(?=\p{M})[\p{Inherited}\p{Cyrillic}\p{Hebrew}\p{Arabic}\p{Syriac}]"
)
_MARK = regex.compile(r"\p{M}")
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_HALF_WORD = regex.compile(r"[\p{Han}\p{Yi}]")
# Line_Break=SA is Thai, Lao, Khmer, Burmese and their neighbours.
_QUARTER_WORD = regex.compile(r"[\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}\p{Line_Break=SA}]")
_NO_LETTERS = f" {QUARTER}{HALF}{MARK}{APOSTROPHE}".encode()
_BETWEEN_SPACES = re.compile(r"\S+")


class _Spellings(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        plain = APOSTROPHE if chr(code) in _APOSTROPHES else plain.translate(_LIGATURES)
        self[code] = "".join(map(_spell_plain, plain))
        return self[code]


def _spell_plain(character: str) -> str:
    if character in _APOSTROPHES:
        return APOSTROPHE
    if _INVISIBLE.match(character) or _ACCENT.match(character):
        return ""
    letter = _LOOKALIKES.get(character, character)
    if _MARK.match(character):
        return f"{MARK}{letter} " if _is_unspaced(character) else f"{MARK}{letter}"
    if not _LETTER.match(character):
        return " "
    if _HALF_WORD.match(character):
        return f"{HALF}{letter} "
    return f"{QUARTER}{letter} " if _is_unspaced(character) else letter


def _is_unspaced(character: str) -> bool:
    return bool(_QUARTER_WORD.match(character))


_SPELLINGS = _Spellings()


# The metrics of a pair spell its two texts several times.
@lru_cache(maxsize=2)
def spell(text: str) -> str:
    """The folded letters, with spaces for punctuation and the signs above."""
    # Decomposing the whole text first puts a letter's marks in one order.
    return unicodedata.normalize("NFD", text).translate(_SPELLINGS)


def fold(text: str) -> str:
    """The letters and digits alone. Two texts are the same words if these are equal."""
    return spell(text).encode().translate(None, _NO_LETTERS).decode()


@cache
def folded_size(character: str) -> int:
    """In bytes of UTF-8, which is how searches count their places."""
    return len(fold(character).encode())


def tail(text: str, size: int) -> str:
    """The shortest end of the text that folds to `size` bytes or more, or else all of it."""
    start = len(text)
    while start and size > 0:
        start -= 1
        size -= folded_size(text[start])
    return text[start:]


def tokens(text: str) -> list[str]:
    """For ROUGE: split at apostrophes too, and after each letter of a script without spaces."""
    spelt = spell(text).replace(QUARTER, " ").replace(HALF, " ").replace(APOSTROPHE, " ")
    return spelt.replace(f" {MARK}", MARK).split()


def foldings(characters: Iterable[str]) -> dict[str, str]:
    """`fold` as a table, for a page that searches these characters however a reader types them."""
    plain = set(unicodedata.normalize("NFKD", "".join(characters)))
    known = "".join(plain.union(_APOSTROPHES, _LOOKALIKES, map(chr, _LIGATURES)))
    cases = unicodedata.normalize("NFKD", known + known.upper() + known.casefold())
    return {character: fold(character) for character in sorted(set(cases))}


def word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where a text may be cut: at white space, and after each word's worth of unspaced letters."""
    spans = map(re.Match.span, _BETWEEN_SPACES.finditer(text))
    return spans if text.isascii() else _divided(text, spans)


def _divided(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, end in spans:
        quarters = 0
        for place in () if text[start:end].isascii() else range(start, end):
            spelt = _SPELLINGS[ord(text[place])]
            own = spelt.count(QUARTER) + 2 * spelt.count(HALF)
            if own and quarters >= WORD:
                yield start, place
                start, quarters = place, quarters - WORD
            quarters += own
        yield start, end
