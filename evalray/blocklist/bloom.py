"""Bloom filter kernels (Bloom, 1970). Their hashing is part of the stored format.

A key is a context hash and a lane from 0 to 63. Each probe picks a 64-bit word and a rotation
from the context alone, and the lane picks the bit. One key's probes are as independent as in any
Bloom filter, so the usual error rate holds, but a single read answers for all 64 lanes. An
n-gram's context is its prefix with all but the low six bits of its last id, which makes listing
the blocked ids cost a few reads per 64 ids.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from evalray._util.jit import helper, kernel
from evalray.blocklist.storage import Arrays

Table = NDArray[np.uint64]
Ids = NDArray[np.int64]
# A row for each segment: the address, length and probes of its two tables. numba would take longer
# to be handed a list of arrays than to search them.
Layout = NDArray[np.int64]

_NGRAMS, _PREFIXES = 0, 3
_KEYS_AT_ONCE = 64
# Each probe rules out half of the 64 lanes.
_USUAL_PROBES = 10
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ZERO, _ONE, _LANE = np.uint64(0), np.uint64(1), np.uint64(63)


def dimensions(capacity: int, error_rate: float) -> tuple[int, int]:
    """The 64-bit words and the probes per key that give `error_rate` at `capacity` keys."""
    probes = max(1, round(-math.log2(error_rate)))
    bits = -probes * capacity / math.log1p(-(error_rate ** (1 / probes)))
    return math.ceil(bits / 64), probes


@helper
def _mix(state: np.uint64, value: int) -> np.uint64:
    """SplitMix64's output number `value` for the seed `state`."""
    mixed = state + (np.uint64(value) + _ONE) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@helper
def _hash(ids: Ids, start: int, end: int) -> np.uint64:
    state = _GOLDEN
    for position in range(start, end):
        state = _mix(state, ids[position])
    return state


@helper
def _probe(length: int, context: np.uint64, number: int) -> tuple[np.uint64, np.uint64]:
    """The word and the rotation of one probe, in a table of `length` words."""
    mixed = _mix(context, number)
    # The high half of a 64 x 32 bit product spreads evenly over the table without a division.
    words, half = np.uint64(length), np.uint64(32)
    low = ((mixed & np.uint64(0xFFFFFFC0)) * words) >> half
    return ((mixed >> half) * words + low) >> half, mixed & _LANE


@kernel
def _insert(table: Table, probes: int, contexts: Table, lanes: Ids) -> int:
    """Store keys, and count the new ones."""
    indices = np.empty(_KEYS_AT_ONCE * probes, np.uint64)
    bits = np.empty(_KEYS_AT_ONCE * probes, np.uint64)
    new = 0
    for first in range(0, len(contexts), _KEYS_AT_ONCE):
        keys = min(_KEYS_AT_ONCE, len(contexts) - first)
        for key in range(keys):
            for number in range(probes):
                index, rotation = _probe(len(table), contexts[first + key], number)
                indices[key * probes + number] = index
                bits[key * probes + number] = _ONE << (
                    (rotation + np.uint64(lanes[first + key])) & _LANE
                )
        # In a loop that does nothing else, the cache misses of a large table overlap.
        for place in range(keys * probes):
            bits[place] &= ~table[indices[place]]
        for key in range(keys):
            fresh = _ZERO
            for place in range(key * probes, (key + 1) * probes):
                fresh |= bits[place] & ~table[indices[place]]
                table[indices[place]] |= bits[place]
            new += int(fresh != _ZERO)
    return new


@kernel
def insert_windows(
    ngrams: Table, probes: int, prefixes: Table, prefix_probes: int, ids: Ids, n: int
) -> int:
    """Store every window of a document, and count the new ones."""
    count = max(len(ids) - n + 1, 0)
    starts, contexts = np.empty(count, np.uint64), np.empty(count, np.uint64)
    for first in range(count):
        starts[first] = _hash(ids, first, first + n - 1)
        contexts[first] = _mix(starts[first], ids[first + n - 1] >> 6)
    _insert(prefixes, prefix_probes, starts, np.zeros(count, np.int64))
    return _insert(ngrams, probes, contexts, ids[n - 1 :] & 63)


def _as_pointer(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint64)(address), lower


_pointer = cast(Callable[[int], Any], intrinsic(_as_pointer))


@helper
def _rotated(word: np.uint64, rotation: np.uint64) -> np.uint64:
    return (word >> rotation) | (word << ((np.uint64(64) - rotation) & _LANE))


@helper
def _present(layout: Layout, row: int, first: int, context: np.uint64, lanes: np.uint64) -> Any:
    """Those of the bits in `lanes` whose keys are in the table whose columns begin at `first`."""
    table, length = _pointer(layout[row, first]), layout[row, first + 1]
    for number in range(layout[row, first + 2]):
        index, rotation = _probe(length, context, number)
        lanes &= _rotated(table[index], rotation)
        if lanes == _ZERO:
            break
    return lanes


@kernel
def _has_prefix(layout: Layout, ids: Ids) -> bool:
    prefix = _hash(ids, 0, len(ids))
    for row in range(len(layout)):  # noqa: SIM110
        if _present(layout, row, _PREFIXES, prefix, _ONE):
            return True
    return False


@kernel
def _count_windows(layout: Layout, ids: Ids, n: int) -> int:
    found = 0
    for last in range(n - 1, len(ids)):
        prefix = _hash(ids, last - n + 1, last)
        context, lane = _mix(prefix, ids[last] >> 6), _ONE << np.uint64(ids[last] & 63)
        for row in range(len(layout)):
            has_prefix = _present(layout, row, _PREFIXES, prefix, _ONE)
            if has_prefix and _present(layout, row, _NGRAMS, context, lane):
                found += 1
                break
    return found


@kernel
def _count_in_spans(layout: Layout, ids: Ids, starts: Ids, ends: Ids, n: int) -> Ids:
    counts = np.empty(len(starts), np.int64)
    for span in range(len(starts)):
        counts[span] = _count_windows(layout, ids[starts[span] : ends[span]], n)
    return counts


@kernel
def _add_lanes(layout: Layout, row: int, prefix: np.uint64, groups: Table) -> None:
    """Join to each of the `groups` of 64 ids what `_present` gives for it after the prefix."""
    table, length = _pointer(layout[row, _NGRAMS]), layout[row, _NGRAMS + 1]
    probes, size = layout[row, _NGRAMS + 2], len(groups)
    contexts, lanes = np.empty_like(groups), np.empty_like(groups)
    indices, rotations = np.empty_like(groups), np.empty_like(groups)
    for group in range(size):
        contexts[group], lanes[group] = _mix(prefix, group), ~_ZERO
    # Most groups need these probes. In loops without branches, their cache misses overlap.
    for number in range(min(probes, _USUAL_PROBES)):
        for group in range(size):
            indices[group], rotations[group] = _probe(length, contexts[group], number)
        for group in range(size):
            lanes[group] &= _rotated(table[indices[group]], rotations[group])
    for group in range(size):
        if lanes[group]:
            groups[group] |= _present(layout, row, _NGRAMS, contexts[group], lanes[group])


@kernel
def _completions(layout: Layout, ids: Ids, ends: Ids, n: int, size: int) -> Ids:
    groups = np.zeros((size + 63) >> 6, np.uint64)
    found = [0][:0]
    for index, end in enumerate(ends):
        start = end
        while start > max(end - n + 1, 0) and ids[start - 1] >= 0:
            start -= 1
        prefix, is_known = _hash(ids, start, end), False
        for row in range(len(layout) if end - start == n - 1 else 0):
            if _present(layout, row, _PREFIXES, prefix, _ONE):
                _add_lanes(layout, row, prefix, groups)
                is_known = True
        for group in range(len(groups) if is_known else 0):
            token, lanes, groups[group] = group << 6, groups[group], _ZERO
            while lanes != _ZERO and token < size:
                if lanes & _ONE:
                    found.append(index)
                    found.append(token)
                lanes >>= _ONE
                token += 1
    return np.array(found)


class BloomTables:
    """The filters of any number of segments, asked in one call."""

    def __init__(self, files: Sequence[tuple[Mapping[str, Any], Arrays]]) -> None:
        # Holding the arrays keeps their addresses good.
        self._files = files
        rows = [
            (arrays[name].ctypes.data, len(arrays[name]), header[probes])
            for header, arrays in files
            for name, probes in (("ngrams", "probes"), ("prefixes", "prefix_probes"))
        ]
        self._layout = np.array(rows, np.int64).reshape(-1, 6)

    def has_prefix(self, ids: Ids) -> bool:
        return _has_prefix(self._layout, ids)

    def count_windows(self, ids: Ids, n: int) -> int:
        """How many windows of n ids are stored."""
        return _count_windows(self._layout, ids, n)

    def count_in_spans(self, ids: Ids, starts: Ids, ends: Ids, n: int) -> Ids:
        """What `count_windows` gives for each span of the ids."""
        return _count_in_spans(self._layout, ids, starts, ends, n)

    def completions(self, ids: Ids, ends: Ids, n: int, size: int) -> Ids:
        """Each index in `ends` with each id below `size` that completes the n-1 ids before it."""
        return _completions(self._layout, ids, ends, n, size).reshape(-1, 2)
