"""Whether a stretch of letters, or which part of it, stands in one of an index's documents."""

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import helper, kernel, widen
from evalray.text.folding import WORD
from evalray.text.letters import Letters, common_length, quarters, weight
from evalray.text.search import LONG, Longs, SuffixArray, common_at, locate

# For a stretch that begins inside a word, so many places of its remainder are tried.
_PLACES = 4096


@kernel
def words_between(text: Letters, start: int, end: int) -> int:
    return quarters(text, start, end - start) // WORD


@helper
def _is_held(text: Letters, start: int, end: int, index: SuffixArray) -> bool:
    if end <= start:
        return False
    row = locate(text, start, index, 0, end - start, False)
    if common_at(text, start, index, row, end - start) == end - start:
        return True
    # The index lists word starts alone, so look from the next one, and then back.
    inner = start + 1
    while inner < end and not weight(text, inner):
        inner += 1
    first = locate(text, inner, index, 0, end - inner, False)
    for row in range(first, first + _PLACES * (inner < end)):
        if common_at(text, inner, index, row, end - inner) < end - inner:
            break
        place = widen(index.suffixes[row])
        if common_length(text, inner, index.letters, place, -1, inner - start) == inner - start:
            return True
    return False


@kernel
def are_held(text: Letters, spans: Longs, index: SuffixArray) -> NDArray[np.bool_]:
    """For each row of a start and an end, whether those letters stand whole in one document."""
    held = np.empty(len(spans), np.bool_)
    for row in range(len(spans)):
        held[row] = _is_held(text, spans[row, 0], spans[row, 1], index)
    return held


@kernel
def longest_held(text: Letters, start: int, end: int, index: SuffixArray) -> tuple[int, int]:
    """The start and end of the longest run of a stretch's whole words that one document holds."""
    best = (start, start)
    while end - start > best[1] - best[0]:
        common = 0
        if weight(text, start):
            row = locate(text, start, index, 0, end - start, False)
            for near in (row - 1, row):
                common = max(common, common_at(text, start, index, near, end - start))
            while common and start + common < end and not weight(text, start + common):
                common -= 1
            if common > best[1] - best[0]:
                best = (start, start + common)
        # To jump keeps the time linear. It can only make the answer shorter.
        start += max(common - LONG, 1)
    return best
