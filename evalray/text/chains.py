"""Near-verbatim copies: chains of quotes with at most two words between them on each side.

A chain is grown both ways from a quote of four words. It is never longer than the best chain that
there is. To keep the time linear, each step weighs only a few places and a few ways to go on.
"""

import numpy as np

from evalray._util.jit import helper, kernel, widen
from evalray.text.folding import WORD
from evalray.text.letters import (
    Letters,
    common_length,
    is_letter,
    quarters,
    quote_around,
    quote_length,
    weight,
)
from evalray.text.search import (
    END,
    LONG,
    PLACE,
    WORDS,
    Found,
    Longs,
    SuffixArray,
    common_at,
    could_hold,
    locate,
)

_SEED_WORDS = 4
_GAP = 2 * WORD
# A gap is measured in letters where the text has no spaces to go by, or one after every letter.
_GAP_LETTERS = 40
_PLACES = 8
_WAYS = 8
# How many long chains may pass over one letter of the text.
_VISITS = 8
_PLACE_END = PLACE + 1
# A way's columns: its place in each text, its quarters, and whether it is spelt letter by letter.
_I, _J, _QUARTERS, _SPACED = range(4)
# The visits to each letter, a table of ways, and where each text may resume after a gap.
_Room = tuple[Longs, Longs, Longs]


@kernel
def find_chains(text: Letters, index: SuffixArray, starts: Longs) -> Longs:
    """The best chain that begins at each place, as rows of `find_quotes` in the text's order.

    A fifth column has its end in the protected text. `starts` is from `look_up`.
    """
    protected, resume = index.letters, 0
    visits = np.zeros(len(text.codes), np.int64)
    # Where each of the latest chains ends in the text, and begins and ends in the protected text.
    recent, chains = np.zeros((4 * _PLACES, 3), np.int64), 0
    room = (visits, np.empty((_WAYS, 4), np.int64), np.empty((2, _GAP_LETTERS + 1), np.int64))
    best = np.zeros((len(text.codes), 5), np.int64)
    for at in range(len(starts)):
        start, low = starts[at, 0], starts[at, 1]
        if start < resume or not could_hold(starts[at, 2], _SEED_WORDS):
            continue
        middle = locate(text, start, index, low, LONG, False)
        for nearest, step in ((middle, 1), (middle - 1, -1)):
            for row in range(nearest, nearest + step * _PLACES, step):
                common = common_at(text, start, index, row, LONG)
                if common < 2 * _SEED_WORDS or visits[start] >= _VISITS:
                    break
                # Within a long quote, one start is as good as the next.
                resume = start + LONG // 2 if common == LONG else resume
                place = widen(index.suffixes[row])
                if _is_known(recent, start, place):
                    continue
                length = quote_length(text, start, protected, place, 1, common)
                if quarters(protected, place, length) < _SEED_WORDS * WORD:
                    continue
                first, end, words, source, source_end = _chain(text, start, protected, place, room)
                slot, chains = chains % len(recent), chains + 1
                recent[slot, 0], recent[slot, 1], recent[slot, 2] = end, source, source_end
                if end - first >= LONG:
                    for letter in range(first, end):
                        visits[letter] += 1
                if (words, -source) > (best[first, WORDS], -best[first, PLACE]):
                    _put(best, first, (first, end, words, source))
                    best[first, _PLACE_END] = source_end
    count = 0
    for first in range(len(best)):
        if best[first, WORDS]:
            _put(best, count, (first, best[first, END], best[first, WORDS], best[first, PLACE]))
            best[count, _PLACE_END] = best[first, _PLACE_END]
            count += 1
    return best[:count]


@helper
def _is_known(recent: Longs, i: int, j: int) -> bool:
    for chain in range(len(recent)):
        if i < recent[chain, 0] and recent[chain, 1] <= j < recent[chain, 2]:
            return True
    return False


@helper
def _chain(
    text: Letters, i: int, protected: Letters, j: int, room: _Room
) -> tuple[int, int, int, int, int]:
    """Its start and end in the text, its words, and its start and end in the protected text."""
    behind = _open_length(text, i, protected, j, -1, room[0])
    start, length = quote_around(text, i, protected, j, behind)
    source = start + j - i
    spaced = _is_spaced(text, start, protected, source, length)
    before = _grow(text, protected, (start, source, 0, spaced), -1, room)
    after = _grow(text, protected, (start + length, source + length, 0, spaced), 1, room)
    total = before[_QUARTERS] + quarters(protected, source, length) + after[_QUARTERS]
    return before[_I], after[_I], total // WORD, before[_J], after[_J]


@helper
def _grow(text: Letters, protected: Letters, origin: Found, step: int, room: _Room) -> Found:
    """A beam search, which always takes up the way that has come least far."""
    (visits, ways, resumes), best = room, origin
    count = _offer(ways, 0, origin)
    while count:
        last = 0
        for way in range(count):
            last = way if step * ways[way, _I] < step * ways[last, _I] else last
        i, j, total, spaced = ways[last, _I], ways[last, _J], ways[last, 2], ways[last, 3]
        count -= 1
        _put(ways, last, (ways[count, 0], ways[count, 1], ways[count, 2], ways[count, 3]))
        if step * (best[_I] - i) > LONG:
            continue
        own = _after_gap(text, i, step, len(resumes[0]) * WORD if spaced else _GAP, resumes[0])
        for b in resumes[1, : _after_gap(protected, j, step, _GAP, resumes[1])]:
            for a in resumes[0, : own if weight(protected, b) else 0]:
                common = _open_length(text, a, protected, b, step, visits)
                length = quote_length(text, a, protected, b, step, common) if common else 0
                back = min(step, 0) * length
                gain = quarters(protected, b + back, length)
                # Less than a word of an unspaced script would match by chance without end.
                if gain >= WORD or (gain and weight(protected, b + back) == WORD):
                    is_spaced = _is_spaced(text, a + back, protected, b + back, length)
                    longer = (a + step * length, b + step * length, total + gain, is_spaced)
                    best = longer if longer[_QUARTERS] > best[_QUARTERS] else best
                    count = _offer(ways, count, longer)
    return best


@helper
def _open_length(
    text: Letters, i: int, protected: Letters, j: int, step: int, visits: Longs
) -> int:
    """The common length, as far as no letter has had all its visits."""
    length = 0
    while visits[i + min(step, 0)] < _VISITS and common_length(text, i, protected, j, step, 1):
        i, j, length = i + step, j + step, length + 1
    return length


@helper
def _after_gap(text: Letters, edge: int, step: int, most: int, places: Longs) -> int:
    """Fill `places` with those that leave at most `most` quarters out, and count them."""
    place, count, skipped = edge, 0, 0
    for _ in range(len(places)):
        # A gap that begins inside a word has that word in it too.
        is_inside = place != edge and not weight(text, min(place, edge))
        if skipped + WORD * is_inside <= most:
            places[count], count = place, count + 1
        if skipped > most or not text.codes[place + min(step, 0)]:
            break
        earlier, place = place, place + step
        while not is_letter(text.codes[place]):
            place += step
        skipped += weight(text, min(place, earlier))
    return count


@helper
def _is_spaced(text: Letters, i: int, protected: Letters, j: int, length: int) -> int:
    """Whether the text has spelt this quote letter by letter."""
    own = theirs = letters = 0
    for offset in range(length):
        own += weight(text, i + offset) > 0
        theirs += weight(protected, j + offset) > 0
        letters += is_letter(text.codes[i + offset])
    return int(theirs < own == letters)


@helper
def _offer(ways: Longs, count: int, way: Found) -> int:
    """Keep the way unless a better one has come to the same place, or there are enough of them."""
    rival = 0
    for other in range(count):
        if ways[other, _I] == way[_I] and ways[other, _J] == way[_J]:
            rival = other
            break
        rival = other if ways[other, _QUARTERS] < ways[rival, _QUARTERS] else rival
    else:
        if count < len(ways):
            _put(ways, count, way)
            return count + 1
    if ways[rival, _QUARTERS] < way[_QUARTERS]:
        _put(ways, rival, way)
    return count


@helper
def _put(ways: Longs, row: int, way: Found) -> None:
    ways[row, _I], ways[row, _J], ways[row, _QUARTERS], ways[row, _SPACED] = way
