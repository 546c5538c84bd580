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
    """Rows of states (and one to close the last edge list) and of edges, sorted for search.

    Building spends its time on cache misses. So states take the even rows of one table, each with
    its first edge, often the only one, in the next row. Only the other edges, fewer than there are
    symbols, follow at the end and go through a hash table.
    """
    others = 2 * (2 * len(symbols) + 2)
    rows = np.empty((others + len(symbols) + 1, 4), np.int32)
    slots = np.full(1 << (2 * len(symbols)).bit_length(), -1, np.int32)
    last_state, free = _construct(symbols, rows, slots, others)
    states, firsts = rows[: last_state + 1 : 2].copy(), rows[1 : last_state + 2 : 2]
    edges = _sorted_edges(states, firsts, rows[others:free], int(symbols.max(initial=0)) + 1)
    states[:, _LINK] >>= 1
    edges[:, _TARGET] >>= 1
    return states, edges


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
def _construct(symbols: Ints, rows: Ints, slots: Ints, free: int) -> tuple[int, int]:
    def start(state: int, length: int, link: int, first_end: int) -> None:
        rows[state, _LENGTH], rows[state, _LINK] = length, link
        rows[state, _FIRST_END], rows[state, _EDGES] = first_end, 0
        rows[state + 1, _LABEL] = rows[state + 1, _NEXT] = -1

    def find(state: int, label: int) -> int:
        if rows[state + 1, _LABEL] == label:
            return state + 1
        return -1 if rows[state + 1, _NEXT] < 0 else slots[_slot(slots, rows, state, label)]

    def connect(state: int, label: int, target: int, free: int) -> int:
        edge = state + 1
        if rows[state + 1, _LABEL] >= 0:
            edge = slots[_slot(slots, rows, state, label)] = free
            rows[edge, _NEXT], rows[state + 1, _NEXT] = rows[state + 1, _NEXT], edge
            free += 1
        rows[edge, _LABEL], rows[edge, _TARGET], rows[edge, _SOURCE] = label, target, state
        rows[state, _EDGES] += 1
        return free

    start(0, 0, -1, 0)
    unused, last = 2, 0
    for position in range(len(symbols)):
        label, state, last, edge = symbols[position], last, unused, -1
        start(last, position + 1, 0, position)
        unused += 2
        while state >= 0:
            edge = find(state, label)
            if edge >= 0:
                break
            free = connect(state, label, last, free)
            state = rows[state, _LINK]
        if state < 0:
            continue
        known, length = rows[edge, _TARGET], rows[state, _LENGTH] + 1
        if rows[known, _LENGTH] == length:
            rows[last, _LINK] = known
            continue
        # Only the shorter runs of `known` also end here, so they move to a state of their own.
        clone = unused
        start(clone, length, rows[known, _LINK], rows[known, _FIRST_END])
        unused += 2
        rows[known, _LINK] = rows[last, _LINK] = clone
        edge = known + 1
        while edge >= 0:
            free = connect(clone, rows[edge, _LABEL], rows[edge, _TARGET], free)
            edge = rows[edge, _NEXT]
        while state >= 0:
            edge = find(state, label)
            if rows[edge, _TARGET] != known:
                break
            rows[edge, _TARGET] = clone
            state = rows[state, _LINK]
    start(unused, 0, 0, 0)
    return unused, free


@kernel
def _sorted_edges(states: Ints, firsts: Ints, others: Ints, labels: int) -> Ints:
    """Two counting sorts, by label and by state. Each state's count becomes its first edge."""
    places = np.zeros(labels + 1, np.int32)
    for edge in range(len(others)):
        places[others[edge, _LABEL] + 1] += 1
    for label in range(labels):
        places[label + 1] += places[label]
    order = np.empty(len(others), np.int32)
    for edge in range(len(others)):
        order[places[others[edge, _LABEL]]] = edge
        places[others[edge, _LABEL]] += 1
    ends, total = np.empty(len(states), np.int32), 0
    for state in range(len(states)):
        ends[state], total = total, total + int(states[state, _EDGES])
        states[state, _EDGES] = ends[state]
    edges = np.empty((total, 2), np.int32)
    for ranked in order:
        place = ends[others[ranked, _SOURCE] >> 1]
        edges[place, _LABEL], edges[place, _TARGET] = (
            others[ranked, _LABEL],
            others[ranked, _TARGET],
        )
        ends[others[ranked, _SOURCE] >> 1] += 1
    for state in range(len(states)):
        label, place = firsts[state, _LABEL], ends[state]
        if label < 0:
            continue
        while place > states[state, _EDGES] and edges[place - 1, _LABEL] > label:
            edges[place, _LABEL] = edges[place - 1, _LABEL]
            edges[place, _TARGET] = edges[place - 1, _TARGET]
            place -= 1
        edges[place, _LABEL], edges[place, _TARGET] = label, firsts[state, _TARGET]
    return edges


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
