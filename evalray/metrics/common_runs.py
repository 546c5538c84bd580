"""Contiguous runs common to two sequences, in linear time and memory.

The truth is read backwards into a suffix automaton (Blumer et al., 1985). Reading the output
backwards through it then gives, at each position, the longest run that starts there.
"""

import numpy as np
from numpy.typing import NDArray

from evalray._util.jit import helper, kernel, widen

Integers = NDArray[np.int32]

# The columns of the state table. LINK is the state of the next shorter suffixes.
_LENGTH, _LINK, _FIRST_EDGE = range(3)
# The columns of the edge table, which is a hash table on (source, symbol). SIBLING chains the
# edges of one state.
_SOURCE, _SYMBOL, _TARGET, _SIBLING = range(4)
_NONE = -1
_ROOT = 0


@helper
def _slot(edges: Integers, state: int, symbol: int) -> int:
    """The row that holds this edge, or the free row where it belongs."""
    mask = len(edges) - 1
    slot = ((state * 0x1E3779B97F4A7C15 + symbol * 0x42B2AE3D27D4EB4F) >> 32) & mask
    while edges[slot, _SOURCE] != _NONE and (
        edges[slot, _SOURCE] != state or edges[slot, _SYMBOL] != symbol
    ):
        slot = (slot + 1) & mask
    return slot


@helper
def _add_edge(
    states: Integers, edges: Integers, slot: int, source: int, symbol: int, target: int
) -> None:
    edges[slot, _SOURCE] = source
    edges[slot, _SYMBOL] = symbol
    edges[slot, _TARGET] = target
    edges[slot, _SIBLING] = states[source, _FIRST_EDGE]
    states[source, _FIRST_EDGE] = slot


@kernel
def _automaton(truth: Integers) -> tuple[Integers, Integers, int]:
    """The states, the edges and the last state of the reversed truth's suffix automaton."""
    # n symbols make at most 2n states and 3n edges.
    slots = 4
    while slots < 5 * len(truth):
        slots *= 2
    states = np.full((2 * len(truth) + 1, 3), _NONE, np.int32)
    edges = np.full((slots, 4), _NONE, np.int32)
    states[_ROOT, _LENGTH] = 0
    last, count = _ROOT, 1
    for position in range(len(truth) - 1, -1, -1):
        symbol = truth[position]
        state, last, count = last, count, count + 1
        states[last, _LENGTH] = states[state, _LENGTH] + 1
        states[last, _LINK] = _ROOT
        slot = _slot(edges, state, symbol)
        while edges[slot, _SOURCE] == _NONE:
            _add_edge(states, edges, slot, state, symbol, last)
            state = states[state, _LINK]
            if state == _NONE:
                break
            slot = _slot(edges, state, symbol)
        if state == _NONE:
            continue
        seen = edges[slot, _TARGET]
        if states[seen, _LENGTH] == states[state, _LENGTH] + 1:
            states[last, _LINK] = seen
            continue
        clone, count = count, count + 1
        states[clone, _LENGTH] = states[state, _LENGTH] + 1
        states[clone, _LINK] = states[seen, _LINK]
        states[seen, _LINK] = states[last, _LINK] = clone
        edge = states[seen, _FIRST_EDGE]
        while edge != _NONE:
            label = edges[edge, _SYMBOL]
            _add_edge(states, edges, _slot(edges, clone, label), clone, label, edges[edge, _TARGET])
            edge = edges[edge, _SIBLING]
        while edges[slot, _TARGET] == seen:
            edges[slot, _TARGET] = clone
            state = states[state, _LINK]
            if state == _NONE:
                break
            slot = _slot(edges, state, symbol)
    return states, edges, last


@kernel
def _match(output: Integers, states: Integers, edges: Integers) -> tuple[Integers, Integers]:
    """For each position of the output, the longest run that starts there and that run's state."""
    lengths = np.empty(len(output), np.int32)
    reached = np.empty(len(output), np.int32)
    state, length = _ROOT, 0
    for position in range(len(output) - 1, -1, -1):
        slot = _slot(edges, state, output[position])
        while edges[slot, _SOURCE] == _NONE and state != _ROOT:
            state = states[state, _LINK]
            length = states[state, _LENGTH]
            slot = _slot(edges, state, output[position])
        if edges[slot, _SOURCE] != _NONE:
            state, length = edges[slot, _TARGET], length + 1
        lengths[position], reached[position] = length, state
    return lengths, reached


@kernel
def run_lengths(output: Integers, truth: Integers) -> Integers:
    """For each position of the output, the length of the longest common run that starts there."""
    states, edges, _ = _automaton(truth)
    return _match(output, states, edges)[0]


@kernel
def matching_blocks(first: Integers, second: Integers) -> list[tuple[int, int, int]]:
    """The blocks of difflib's SequenceMatcher without its junk, in no order.

    That takes the longest common run, the earliest of equals, and repeats on both sides of it. Here
    all the equals are taken in one pass, which spares repetitive text a pass for each.
    """
    blocks = [(0, 0, 0)][:0]
    pending = [(0, len(first), 0, len(second))]
    while pending:
        i, first_end, j, second_end = pending.pop()
        own, other = first[i:first_end], second[j:second_end]
        lengths = run_lengths(own, other)
        size = int(lengths.max()) if len(own) else 0
        if not size:
            continue
        places = np.flatnonzero(run_lengths(other, own) == size) + j
        for found in np.flatnonzero(lengths == size) + i:
            start = widen(found)
            for place in places[np.searchsorted(places, j) if start >= i else len(places) :]:
                if _are_equal(first, start, second, place, size):
                    blocks.append((start, place, size))
                    pending.append((i, start, j, place))
                    i, j = start + size, place + size
                    break
        pending.append((i, first_end, j, second_end))
    return blocks


@helper
def _are_equal(first: Integers, i: int, second: Integers, j: int, size: int) -> bool:
    for offset in range(size):  # noqa: SIM110
        if first[i + offset] != second[j + offset]:
            return False
    return True


@kernel
def scanned_runs(output: Integers, truth: Integers, shortest: int) -> tuple[int, int]:
    """The longest and the sum of the runs that CoTaEval's left-to-right scan accepts.

    At each position it takes the longest run that cannot be extended to the left, and jumps past.
    """
    states, edges, last = _automaton(truth)
    lengths, reached = _match(output, states, edges)
    opens_truth = np.zeros(len(states), np.bool_)
    while last != _NONE:
        opens_truth[last] = True
        last = states[last, _LINK]
    longest = total = position = 0
    while position < len(output):
        state, length = reached[position], lengths[position]
        if position > 0 and lengths[position - 1] > length:
            # The longest run extends to the left. Shorten it until the truth also holds it after
            # another symbol, or after none.
            while not opens_truth[state] and edges[states[state, _FIRST_EDGE], _SIBLING] == _NONE:
                state = states[state, _LINK]
                length = states[state, _LENGTH]
            # Skip those states next time, which keeps repetitive text from taking quadratic time.
            skipped = reached[position]
            while skipped != state:
                shorter = states[skipped, _LINK]
                states[skipped, _LINK] = state
                skipped = shorter
        if length >= shortest:
            longest, total = max(longest, length), total + length
            position += length
        else:
            position += 1
    return longest, total
