"""Finding quotes with a suffix array (Manber and Myers, 1990) over the protected text's letters.

It lists the word starts alone, and a text is looked up from each of its letters. The places that
share those letters may divide them into different words, so each different division is counted.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydivsufsort import divsufsort

from evalray._util.jit import helper, kernel, widen
from evalray.text.folding import WORD
from evalray.text.letters import (
    Bytes,
    Letters,
    common_length,
    frozen,
    is_letter,
    quarters,
    quote_around,
    quote_length,
    weight,
)

Longs = NDArray[np.int64]
Places = NDArray[np.uint32]
# The columns of a table of quotes: where it lies in the text, its words, and where it lies in the
# protected text.
START, END, WORDS, PLACE = range(4)
Found = tuple[int, int, int, int]

# From this many common bytes on, only the nearest few places are counted, and the search jumps to
# near the match's end. That keeps the time linear, however repetitive the texts are.
LONG = 255
_LONG_PLACES = 8
_RESUME = LONG + 65
BLOCK = 64
# Below this, divsufsort takes longer to start than a plain sort takes.
_SMALL = 4096


class SuffixArray(NamedTuple):
    letters: Letters
    suffixes: Places
    # For how many bytes, up to LONG, each suffix has the letters and words of the one before it.
    agreement: Bytes
    # The least agreement in each block.
    minima: Bytes


def suffix_array(letters: Letters) -> SuffixArray:
    if len(letters.codes) < _SMALL:
        suffixes = _merge_sort(
            letters, _word_starts(letters, np.arange(len(letters.codes), dtype=np.int32))
        )
    else:
        suffixes = _word_starts(letters, divsufsort(letters.codes.tobytes()))
    agreement = _agreement(letters, frozen(suffixes))
    minima = np.minimum.reduceat(agreement, np.arange(0, len(agreement), BLOCK))
    return SuffixArray(letters, suffixes, frozen(agreement), frozen(minima))


@kernel
def _word_starts(letters: Letters, places: NDArray[np.int32]) -> Places:
    """Overwrites `places`, which is the largest thing that a build holds."""
    count = 0
    for place in places:
        places[count] = place
        count += weight(letters, place) > 0
    kept = places[:count].astype(np.uint32)
    # The texts' ends sort first.
    return kept[letters.codes[kept] > 0]


@kernel
def _merge_sort(letters: Letters, places: Places) -> Places:
    merged, size, width = np.empty_like(places), len(places), 1
    while width < size:
        for low in range(0, size, 2 * width):
            left, middle, end = low, min(low + width, size), min(low + 2 * width, size)
            right = middle
            for row in range(low, end):
                is_left = right == end
                if left < middle and not is_left:
                    i, j = widen(places[left]), widen(places[right])
                    common = common_length(letters, i, letters, j, 1, _SMALL)
                    is_left = letters.codes[i + common] <= letters.codes[j + common]
                merged[row] = places[left if is_left else right]
                left, right = left + is_left, right + 1 - is_left
        places, merged, width = merged, places, 2 * width
    return places


@kernel
def _agreement(letters: Letters, suffixes: Places) -> Bytes:
    agreement = np.zeros(len(suffixes) + 1, np.uint8)
    for row in range(1, len(suffixes)):
        i, j = widen(suffixes[row - 1]), widen(suffixes[row])
        for length in range(common_length(letters, i, letters, j, 1, LONG) + 1):
            if weight(letters, i + length) != weight(letters, j + length):
                break
            agreement[row] = length
    return agreement


@helper
def _key(codes: Bytes, place: int) -> np.uint64:
    """Eight bytes as a number that sorts as they do. It compiles to one load."""
    key = np.uint64(0)
    for offset in range(8):
        key |= np.uint64(codes[np.uint64(place) + np.uint64(offset)]) << np.uint64(56 - 8 * offset)
    return key


@helper
def _equal_bytes(first: np.uint64, second: np.uint64) -> int:
    """How many two keys begin with."""
    count = 0
    for size in range(8):
        count += (first ^ second) >> np.uint64(8 * size) == 0
    return count


@kernel
def look_up(text: Letters, index: SuffixArray, min_words: int) -> Longs:
    """A row for each letter at which a quote of so many words might start.

    It has the letter's place, where its next 16 bytes belong among the suffixes, and the most
    that a suffix shares of them. The binary searches move in step and without branches, so their
    cache misses overlap.
    """
    codes, suffixes = index.letters.codes, index.suffixes
    starts = _starts_with_room(text, min_words if len(suffixes) else len(text.codes))
    keys, rows = np.empty((2, len(starts)), np.uint64), np.zeros(len(starts), np.int64)
    for at, start in enumerate(starts):
        keys[0, at], keys[1, at] = _key(text.codes, start), _key(text.codes, start + 8)
    places, size = np.empty(len(starts), np.int64), len(suffixes) + 1
    while size > 1:
        half = size >> 1
        for at in range(len(starts)):
            places[at] = suffixes[np.uint64(rows[at] + half - 1)]
        for at in range(len(starts)):
            high, low = _key(codes, places[at]), _key(codes, places[at] + 8)
            rows[at] += half * ((high < keys[0, at]) | (high == keys[0, at]) & (low < keys[1, at]))
        size -= half
    found, count = np.empty((len(starts), 3), np.int64), 0
    for at, start in enumerate(starts):
        shared = 0
        for row in (max(rows[at] - 1, 0), min(rows[at], len(suffixes) - 1)):
            first = _equal_bytes(_key(codes, widen(suffixes[row])), keys[0, at])
            second = _equal_bytes(_key(codes, widen(suffixes[row]) + 8), keys[1, at])
            shared = max(shared, first + second * (first == 8))
        found[count, 0], found[count, 1], found[count, 2] = start, rows[at], shared
        count += could_hold(shared, min_words)
    return found[:count]


@helper
def could_hold(shared: int, words: int) -> bool:
    return shared >= min(2 * words, 16)


@helper
def common_at(text: Letters, start: int, index: SuffixArray, row: int, most: int) -> int:
    if not 0 <= row < len(index.suffixes):
        return 0
    return common_length(text, start, index.letters, widen(index.suffixes[row]), 1, most)


@helper
def locate(text: Letters, start: int, index: SuffixArray, low: int, most: int, past: bool) -> int:
    """Where the text's next `most` bytes belong: before the rows that share them, or `past`."""
    high, stride = len(index.suffixes), 1
    while low < high:
        # The answer is nearly always at hand, so the strides begin small.
        row = min(low + stride - 1, (low + high) >> 1)
        common = common_at(text, start, index, row, most)
        is_before = index.letters.codes[index.suffixes[row] + common] < text.codes[start + common]
        if past if common == most else is_before:
            low, stride = row + 1, min(2 * stride, high)
        else:
            high = row
    return low


@helper
def _deciding_depth(protected: Letters, place: int, common: int, min_words: int) -> int:
    """How far another place must agree with this one to be of no more use than it.

    With too few words here, its last letters need not agree: they could not make up the rest.
    """
    most = 0
    for offset in range(common + 1):
        most += weight(protected, place + offset)
    depth = common
    while depth > 1:
        most += WORD - weight(protected, place + depth)
        if most > WORD * min_words:
            break
        depth -= 1
    return depth


@helper
def _next_unlike(index: SuffixArray, row: int, step: int, length: int) -> int:
    """The next row that differs from this one within `length` bytes, in letters or in words."""
    link = row + max(step, 0)
    while index.agreement[link] >= length:
        is_alike = link % BLOCK == 0 and index.minima[link // BLOCK + min(step, 0)] >= length
        link += step * (BLOCK if is_alike else 1)
    return link + min(step, 0)


@kernel
def _letters_before(text: Letters) -> Longs:
    counts = np.zeros(len(text.codes) + 1, np.int64)
    for place, code in enumerate(text.codes):
        counts[place + 1] = counts[place] + is_letter(code)
    return counts


@kernel
def _starts_with_room(text: Letters, words: int) -> Longs:
    """The letters from which enough of their own text is left for a quote of so many words."""
    has_room, left = np.zeros(len(text.codes), np.bool_), 0
    for place in range(len(text.codes) - 1, 0, -1):
        left = left + is_letter(text.codes[place]) if text.codes[place] else 0
        has_room[place] = left >= 2 * words and is_letter(text.codes[place])
    return np.flatnonzero(has_room)


@helper
def _reach(text: Letters, start: int, index: SuffixArray, low: int) -> tuple[int, int, int]:
    """The row that shares the most with the text from here, how much, and the way away from it."""
    row = locate(text, start, index, low, len(text.codes), False)
    before = common_at(text, start, index, row - 1, len(text.codes))
    after = common_at(text, start, index, row, len(text.codes))
    return (row - 1, before, -1) if before > after else (row, after, 1)


@helper
def _best_quote(
    text: Letters,
    letters: Longs,
    start: int,
    index: SuffixArray,
    reach: tuple[int, int, int],
    min_words: int,
    min_end: int,
    by_words: bool,
) -> Found:
    """Of the quotes from `start`, that with the most words, or else that which reaches furthest."""
    nearest, most, outwards = reach
    best = (0, 0, 0, 0)
    for row, step in ((nearest, outwards), (nearest - outwards, -outwards)):
        common, tries = most, _LONG_PLACES
        while tries:
            common = common_at(text, start, index, row, common)
            is_short = letters[start + common] - letters[start] < 2 * min_words
            if start + common < min_end or (is_short and common < LONG):
                break
            first, shift = start, widen(index.suffixes[row]) - start
            if common < LONG:
                length = quote_length(text, start, index.letters, start + shift, 1, common)
                depth = _deciding_depth(index.letters, start + shift, common, min_words)
                row = _next_unlike(index, row, step, depth)
            else:
                # It may have begun in the stretch that the search jumped over.
                first, length = quote_around(text, start, index.letters, start + shift, start)
                row, tries = row + step, tries - 1
            end, words = first + length, quarters(index.letters, first + shift, length) // WORD
            if words >= min_words and end >= min_end and (end > best[END] or words > best[WORDS]):
                best = (first, end, words, first + shift)
                min_words, min_end = (words + 1, min_end) if by_words else (min_words, end)
    return best


@kernel
def find_quotes(
    text: Letters, index: SuffixArray, starts: Longs, min_words: int, longest_only: bool
) -> Longs:
    """Quotes that each reach further than the one before; or each have more words than it.

    `starts` is what `look_up` gave for as many words or fewer.
    """
    letters = _letters_before(text)
    found, count = np.empty((len(starts), 4), np.int64), 0
    resume = frontier = min_end = 0
    for at in range(len(starts)):
        start, low = starts[at, 0], starts[at, 1]
        if start < resume or not could_hold(starts[at, 2], min_words):
            continue
        reach = _reach(text, start, index, low)
        common = reach[1]
        if common >= LONG:
            if start + common <= frontier:
                continue
            frontier, resume = start + common, start + common - _RESUME
        elif start + common < min_end or common < 2 * min_words:
            continue
        best = _best_quote(text, letters, start, index, reach, min_words, min_end, longest_only)
        if best[WORDS]:
            # Assigning a whole row would take numba seconds to compile.
            for column in range(4):
                found[count, column] = best[column]
            count += 1
            min_words, min_end = (
                (best[WORDS] + 1, 0) if longest_only else (min_words, best[END] + 1)
            )
    return found[:count]


def outermost(quotes: Longs) -> Longs:
    """Those that lie inside no other, in the text's order. Of two that are equal, the first."""
    ordered = quotes[np.lexsort((-quotes[:, WORDS], -quotes[:, END], quotes[:, START]))]
    return ordered[np.diff(np.maximum.accumulate(ordered[:, END]), prepend=0) > 0]


@kernel
def check_ends(
    texts: Letters, index: SuffixArray, min_words: int, fresh: Longs, quoting: Longs, open_: Longs
) -> None:
    """For growing texts, of which the last `fresh` bytes are new.

    Sets `quoting` for each text where a quote ends in those. Raises its `open_` to the number of
    last bytes in which a later quote could still begin.
    """
    letters, starts = _letters_before(texts), look_up(texts, index, min_words)
    ends = np.flatnonzero(texts.codes == 0)[1 : len(fresh) + 1]
    for start, low, _ in starts:
        number = np.searchsorted(ends, start)
        end = ends[number]
        if quoting[number] and open_[number] >= end - start:
            continue
        reach, min_end = _reach(texts, start, index, low), end - fresh[number] + 1
        if start + reach[1] == end:
            open_[number] = max(open_[number], end - start)
        if start + reach[1] >= min_end and not quoting[number]:
            best = _best_quote(texts, letters, start, index, reach, min_words, min_end, False)
            quoting[number] = best[WORDS]
    for number, end in enumerate(ends):
        # The last letters were too few to look up.
        untried = np.searchsorted(letters, letters[end] - 2 * min_words + 1)
        open_[number] = max(open_[number], end - untried)


@kernel
def first_place(text: Letters, index: SuffixArray, quote: Found) -> int:
    """The earliest place in the protected text that makes the same quote."""
    start, length, place = quote[START], quote[END] - quote[START], quote[PLACE]
    low = locate(text, start, index, 0, length, False)
    places = index.suffixes[low : locate(text, start, index, low, length, True)]
    # The least nearly always serves, and then no other is examined.
    for some in (places[places.argmin() :][:1], places):
        for other in some:
            if (
                other < place
                and quote_length(text, start, index.letters, widen(other), 1, length) == length
                and quarters(index.letters, widen(other), length) // WORD == quote[WORDS]
            ):
                place = widen(other)
    return place


def quoted_words(text: Letters, index: SuffixArray, min_words: int) -> tuple[int, int]:
    """The words of the longest quote of `min_words` or more, and of all such quotes together."""
    starts = look_up(text, index, min_words)
    quotes = find_quotes(text, index, starts, min_words, False)
    if not len(quotes):
        return 0, 0
    # Where words are divided in several ways, one that reaches less far may have more of them.
    longest = int(quotes[:, WORDS].max())
    longest = int(
        find_quotes(text, index, starts, longest + 1, True)[:, WORDS].max(initial=longest)
    )
    return longest, max(longest, _covered(text, index, quotes))


@kernel
def _covered(text: Letters, index: SuffixArray, quotes: Longs) -> int:
    counted, total, letters = np.zeros(len(text.codes), np.bool_), 0, 0
    for quote in quotes:
        for place in range(quote[START], quote[END]):
            if not counted[place]:
                total += weight(index.letters, place - quote[START] + quote[PLACE])
                letters += is_letter(text.codes[place])
            counted[place] = True
    return min(total // WORD, letters // 2)


@kernel
def words_inside(protected: Letters, common: NDArray[np.int32], min_words: int) -> Longs:
    """The (start, end) of each run of whole words that fits in the `common` length at its start."""
    size = len(common)
    total, letters, edge = np.zeros((3, size + 1), np.int64)
    for place in range(size):
        total[place + 1] = total[place] + weight(protected, place)
        letters[place + 1] = letters[place] + is_letter(protected.codes[place])
        edge[place] = place if weight(protected, place) else edge[place - 1]
    runs, count = np.empty((size, 2), np.int64), 0
    for start in range(size):
        if weight(protected, start) and protected.codes[start]:
            end = edge[start + common[start]]
            words = (total[end] - total[start]) // WORD
            if min(words, (letters[end] - letters[start]) // 2) >= min_words:
                runs[count, 0], runs[count, 1], count = start, end, count + 1
    return runs[:count]
