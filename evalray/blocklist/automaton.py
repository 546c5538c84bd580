"""Suffix automaton kernels (Blumer et al., 1985).

The automaton accepts exactly the runs of a sequence. Building it and matching a text against it
take linear time, however repetitive either is.
"""

import numpy as np
from numpy.typing import NDArray

from evalray.metrics.kernel import kernel

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Bytes = NDArray[np.uint8]

# Columns of a state: its longest run, its suffix link, where its runs first end, its first edge.
_LENGTH, _LINK, _FIRST_END, _EDGES = range(4)
# Columns of an edge. Only the first two are stored.
_LABEL, _TARGET, _SOURCE, _NEXT = range(4)
_SPACE = ord(" ")


def build(symbols: Ints) -> tuple[Ints, Ints]:
    """Rows of states (and one to close the last edge list) and of edges, sorted for search."""
    slots = np.full(1 << (4 * len(symbols)).bit_length(), -1, np.int32)
    states, edges = _construct(symbols, slots)
    del slots
    order = np.argsort(edges[:, _SOURCE].astype(np.int64) << 32 | edges[:, _LABEL])
    states[0, _EDGES] = 0
    states[1:, _EDGES] = np.bincount(edges[:, _SOURCE], minlength=len(states) - 1).cumsum()
    return states, edges[order, :_SOURCE]


@kernel
def _slot(slots: Ints, edges: Ints, source: int, label: int) -> int:
    """Where the hash table has this edge, or would put it."""
    mask = len(slots) - 1
    slot = ((source * 0x5851F42D4C957F2D + label * 0x2545F4914F6CDD1D) >> 32) & mask
    while slots[slot] >= 0:
        if edges[slots[slot], _SOURCE] == source and edges[slots[slot], _LABEL] == label:
            break
        slot = (slot + 1) & mask
    return slot


@kernel
def _connect(states: Ints, edges: Ints, edge: int, source: int, label: int, target: int) -> None:
    edges[edge, _LABEL], edges[edge, _TARGET], edges[edge, _SOURCE] = label, target, source
    edges[edge, _NEXT] = states[source, _EDGES]
    states[source, _EDGES] = edge


@kernel
def _start(states: Ints, state: int, length: int, link: int, first_end: int) -> None:
    states[state, _LENGTH], states[state, _LINK] = length, link
    states[state, _FIRST_END], states[state, _EDGES] = first_end, -1


@kernel
def _construct(symbols: Ints, slots: Ints) -> tuple[Ints, Ints]:
    states = np.zeros((2 * len(symbols) + 2, 4), np.int32)
    edges = np.empty((3 * len(symbols), 4), np.int32)
    _start(states, 0, 0, -1, 0)
    state_count, edge_count, last = 1, 0, 0
    for position in range(len(symbols)):
        label, state, last = symbols[position], last, state_count
        _start(states, last, position + 1, 0, position)
        state_count += 1
        slot = 0
        while state >= 0:
            slot = _slot(slots, edges, state, label)
            if slots[slot] >= 0:
                break
            slots[slot] = edge_count
            _connect(states, edges, edge_count, state, label, last)
            edge_count += 1
            state = states[state, _LINK]
        if state < 0:
            continue
        known, length = edges[slots[slot], _TARGET], states[state, _LENGTH] + 1
        if states[known, _LENGTH] == length:
            states[last, _LINK] = known
            continue
        # Only the shorter runs of `known` also end here, so they move to a state of their own.
        clone = state_count
        _start(states, clone, length, states[known, _LINK], states[known, _FIRST_END])
        state_count += 1
        states[known, _LINK] = states[last, _LINK] = clone
        edge = states[known, _EDGES]
        while edge >= 0:
            slots[_slot(slots, edges, clone, edges[edge, _LABEL])] = edge_count
            _connect(states, edges, edge_count, clone, edges[edge, _LABEL], edges[edge, _TARGET])
            edge_count += 1
            edge = edges[edge, _NEXT]
        while state >= 0:
            edge = slots[_slot(slots, edges, state, label)]
            if edges[edge, _TARGET] != known:
                break
            edges[edge, _TARGET] = clone
            state = states[state, _LINK]
    return states[: state_count + 1], edges[:edge_count]


@kernel
def _step(states: Ints, edges: Ints, state: int, label: int) -> int:
    low, high = states[state, _EDGES], states[state + 1, _EDGES]
    while low < high:
        middle = (low + high) >> 1
        if edges[middle, _LABEL] == label:
            return int(edges[middle, _TARGET])
        if edges[middle, _LABEL] < label:
            low = middle + 1
        else:
            high = middle
    return -1


@kernel
def _look_up(vocabulary: Bytes, offsets: Longs, text: Bytes, start: int, end: int) -> int:
    """The place of `text[start:end]` in a sorted vocabulary, or -1."""
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) >> 1
        begin, size = offsets[middle], offsets[middle + 1] - offsets[middle]
        order = size - (end - start)
        for step in range(min(size, end - start)):
            if vocabulary[begin + step] != text[start + step]:
                order = -1 if vocabulary[begin + step] < text[start + step] else 1
                break
        if order == 0:
            return middle
        if order < 0:
            low = middle + 1
        else:
            high = middle
    return -1


@kernel
def match(
    states: Ints,
    edges: Ints,
    vocabulary: Bytes,
    offsets: Longs,
    text: Bytes,
    base: int,
    runs: Longs,
) -> None:
    """For each word of `text` (a space follows each), find the longest run that ends there.

    Where it beats `runs[0]`, its length goes there, and `base` plus the place where it first ends
    in the automaton's sequence goes to `runs[1]`.
    """
    state = length = start = word = 0
    for end in range(len(text)):
        if text[end] != _SPACE:
            continue
        label = _look_up(vocabulary, offsets, text, start, end)
        if label < 0:
            state = length = 0
        else:
            # The first state has an edge for every word of the vocabulary, so this ends.
            while True:
                target = _step(states, edges, state, label)
                if target >= 0:
                    break
                state = states[state, _LINK]
                length = states[state, _LENGTH]
            state, length = target, length + 1
        if length > runs[0, word]:
            runs[0, word], runs[1, word] = length, base + states[state, _FIRST_END]
        start, word = end + 1, word + 1
