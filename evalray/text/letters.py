"""Folded texts as arrays, and the rule for when their common letters are a quote.

A place is an offset into the letters' UTF-8. Functions with a `step` read forwards from their
places if it is 1, and backwards if it is -1.
"""

import sys
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import helper, kernel
from evalray.text.folding import APOSTROPHE, HALF, MARK, QUARTER, WORD, folded_size, spell

T = TypeVar("T", bound=np.generic)
Bytes = NDArray[np.uint8]

# So that a search may read this many bytes from any place.
PADDING = 16
_SPACE, _QUARTER, _HALF, _MARK, _APOSTROPHE = map(ord, (" ", QUARTER, HALF, MARK, APOSTROPHE))
_ASCII = bytes.maketrans(bytes(range(128)), spell(bytes(range(128)).decode()).encode())
# One more than each character's folded size, filled as characters are met.
_SIZES = np.zeros(sys.maxunicode + 1, np.uint8)


class Letters(NamedTuple):
    # A zero stands before and after each text, so no match runs from one into the next.
    codes: Bytes
    # Two bits for each code: 3 where a word starts or a text ends, 1 or 2 where a quarter or a half
    # of a word starts, and 0 elsewhere.
    starts: Bytes


def letters_of(texts: Iterable[str]) -> Letters:
    spelt = bytearray(1)
    for text in texts:
        spelt += text.encode().translate(_ASCII) if text.isascii() else spell(text).encode()
        spelt.append(0)
    return Letters(*map(frozen, _separate(np.frombuffer(spelt, np.uint8))))


def code_points(text: str) -> NDArray[np.int64]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)


def folded_sizes(text: str) -> NDArray[np.int64]:
    """The `folded_size` of each character."""
    codes = code_points(text)
    if not (sizes := _SIZES.take(codes)).all():
        for code in np.unique(codes[sizes == 0]).tolist():
            _SIZES[code] = folded_size(chr(code)) + 1
        sizes = _SIZES[codes]
    return sizes.astype(np.int64) - 1


def words_in(text: str) -> int:
    return count_words(letters_of([text]))


def frozen(array: NDArray[T]) -> NDArray[T]:
    """Mapped files are read-only, and numba would compile every kernel again for the other kind."""
    array.flags.writeable = False
    return array


class Folded:
    """A text's letters, and the way back from their places to its characters."""

    def __init__(self, text: str) -> None:
        self.text, self.letters = text, letters_of([text])

    def span(self, start: int, end: int) -> tuple[int, int]:
        first, last = self._ends.searchsorted([start, end - 1]).tolist()
        last += 1
        while last < len(self.text) and unicodedata.combining(self.text[last]):
            last += 1
        return first, last

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return folded_sizes(self.text).cumsum()


@kernel
def _separate(spelt: Bytes) -> tuple[Bytes, Bytes]:
    codes = np.zeros(len(spelt) + PADDING, np.uint8)
    starts = np.zeros(len(codes) // 4 + 1, np.uint8)
    size, pending, is_mark = 0, 3, False
    for code in spelt:
        if code == _SPACE:
            pending = 3
        elif code in (_QUARTER, _HALF):
            pending = code
        elif code == _MARK:
            is_mark = True
        elif code != _APOSTROPHE:
            # A mark stays with the letter before it, whatever stands between them.
            if is_letter(code) and not is_mark:
                starts[size >> 2] |= (pending if code else 3) << 2 * (size & 3)
                pending = 0 if code else 3
            codes[size], size, is_mark = code, size + 1, False
    return codes[: size + PADDING], starts[: (size + PADDING) // 4 + 1]


@helper
def is_letter(code: int) -> bool:
    """Whether a letter begins with this byte."""
    return code & 0xC0 != 0x80


@helper
def weight(text: Letters, place: int) -> int:
    """The quarters of a word that start here; 0 inside a word."""
    bits = (text.starts[np.uint64(place >> 2)] >> 2 * (place & 3)) & 3
    return int(bits + (bits == 3))


@helper
def quarters(protected: Letters, start: int, length: int) -> int:
    """What a run counts for: its words, but at most one for every two letters."""
    total = letters = 0
    for place in range(start, start + length):
        total += weight(protected, place)
        letters += is_letter(protected.codes[np.uint64(place)])
    return min(total, letters * WORD // 2)


@kernel
def count_words(texts: Letters) -> int:
    """What quotes of the whole texts would count."""
    words, start = 0, 1
    for place in range(1, len(texts.codes)):
        if not texts.codes[place]:
            words, start = words + quarters(texts, start, place - start) // WORD, place + 1
    return words


@helper
def common_length(first: Letters, i: int, second: Letters, j: int, step: int, most: int) -> int:
    i, j, length = i + min(step, 0), j + min(step, 0), 0
    while length < most and first.codes[np.uint64(i)] == second.codes[np.uint64(j)] != 0:
        i, j, length = i + step, j + step, length + 1
    return length


@helper
def _is_edge(text: Letters, i: int, protected: Letters, j: int, step: int, length: int) -> bool:
    """A quote may stop inside a word of the text only where that runs its words together."""
    if not weight(protected, j):
        return False
    if weight(text, i):
        return True
    for distance in range(1, length):
        if weight(text, i + step * distance):
            return False
        if weight(protected, j + step * distance):
            return True
    return False


@helper
def _trimmed(text: Letters, i: int, protected: Letters, j: int, step: int, length: int) -> int:
    while length and not _is_edge(
        text, i + step * length, protected, j + step * length, -step, length
    ):
        length -= 1
    return length


@helper
def quote_length(text: Letters, i: int, protected: Letters, j: int, step: int, common: int) -> int:
    """How much of the `common` letters from these places is a quote that has one end at them."""
    length = _trimmed(text, i, protected, j, step, common)
    return length if _is_edge(text, i, protected, j, step, length) else 0


@helper
def quote_around(text: Letters, i: int, protected: Letters, j: int, most: int) -> tuple[int, int]:
    """The start in the text, and the length, of the quote that runs through these places.

    It starts no more than `most` bytes before them.
    """
    behind = common_length(text, i, protected, j, -1, most)
    ahead = common_length(text, i, protected, j, 1, len(text.codes))
    common = _trimmed(text, i + ahead, protected, j + ahead, -1, behind + ahead)
    start = i + ahead - common
    return start, quote_length(text, start, protected, start + j - i, 1, common)
