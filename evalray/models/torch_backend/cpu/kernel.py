"""Causal attention over ragged rows, in float32 whatever the cache holds.

torch's CPU attention pads, and is slow for a single query. This kernel reads each row's own length
and nothing more. Keys are stored in blocks of [head size, LANES positions], so that scores and
outputs are the same small matrix product.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import carray

from evalray.models.torch_backend.cpu.intrinsics import (
    LANES,
    add_product,
    as_pointer,
    largest,
    narrow,
    power_of_two,
    take_ticket,
    widen,
)

# The columns of the table of segments. A segment's first SHARED positions are read from the slot
# SOURCE, which holds the same prompt; those with one source are neighbours in the table, so that
# the prompt comes from memory once.
FIRST_TOKEN, COUNT, SLOT, START, SOURCE, SHARED = range(6)
# The call is one array of integers, since OpenMP passes a thread one pointer.
(TICKET, PHASE, QUERY, KEY, VALUE, OUT, CACHE, TABLE, NUMBERS) = range(9)
(SEGMENTS, TOKENS, HEADS, KEY_HEADS, SIZE, SLOTS, WIDTH, WINDOW) = range(9, 17)
STORE, ATTEND = 0, 1

_TILE = 6
_SMALL_TILE = 3
_QUERIES_PER_TICKET = 8 * _TILE
_LOG2_E = np.float32(math.log2(math.e))
# Taylor's series of 2 ** x, highest power first: within float32's rounding for |x| <= 1/2.
_EXP2 = tuple(np.float32(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Sums may be reordered, so that they vectorise; NaN keeps its meaning."""
    options: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    return cast(Callable[..., Any], numba.njit(**options)(function))


@_compiled
def _exponentiate(scores: Any, softcap: float) -> Any:
    """Softmax in place, but for the division by the sum, which is returned."""
    if softcap:
        for at in range(len(scores)):
            scores[at] = math.tanh(scores[at] / softcap) * softcap
    top = np.float32(-3e38)
    for at in range(len(scores)):
        top = largest(top, scores[at])
    total = np.float32(0)
    for at in range(len(scores)):
        power = (scores[at] - top) * _LOG2_E
        power = np.float32(-100) if power < np.float32(-100) else power
        whole = np.floor(power + np.float32(0.5))
        x = power - whole
        series = ((_EXP2[0] * x + _EXP2[1]) * x + _EXP2[2]) * x + _EXP2[3]
        series = ((series * x + _EXP2[4]) * x + _EXP2[5]) * x + _EXP2[6]
        weight = series * power_of_two(whole)
        scores[at] = weight
        total += weight
    return total


@_compiled
def _multiply(
    rows: int, out: Any, left: Any, right: Any, starts: Any, depth: int, stride: int
) -> None:
    if rows > _SMALL_TILE:
        add_product(_TILE, out, left, right, starts, depth, stride)
    else:
        add_product(_SMALL_TILE, out, left, right, starts, depth, stride)


@_compiled
def _store(call: Any, segment: Any, head: int, key: Any, value: Any, stored: Any) -> None:
    size, plane = call[SIZE], call[WIDTH] * call[SIZE]
    keys = (segment[SLOT] * call[KEY_HEADS] + head) * plane
    values = keys + call[SLOTS] * call[KEY_HEADS] * plane
    for offset in range(segment[COUNT]):
        token, position = segment[FIRST_TOKEN] + offset, segment[START] + offset
        column = stored[keys + position // LANES * LANES * size + position % LANES :]
        row = stored[values + position * size :]
        new_key, new_value = key[token, head], value[token, head]
        for at in range(size):
            column[at * LANES] = new_key[at]
        for at in range(size):
            row[at] = new_value[at]


@_compiled
def _attend(call: Any, segment: Any, head: int, first: int, arrays: Any, scratch: Any) -> None:
    """A tile of one key head's queries, which are numbered by token and then by query head."""
    query, out, stored, numbers = arrays
    queries, scores, sums, totals = scratch
    size, plane, group = call[SIZE], call[WIDTH] * call[SIZE], call[HEADS] // call[KEY_HEADS]
    rows = min(_TILE, segment[COUNT] * group - first)
    window = call[WINDOW] if call[WINDOW] else call[WIDTH]
    begin = max(0, segment[START] + first // group + 1 - window) // LANES * LANES
    end = segment[START] + (first + rows - 1) // group + 1
    own = (segment[SLOT] * call[KEY_HEADS] + head) * plane
    source = (segment[SOURCE] * call[KEY_HEADS] + head) * plane

    for row in range(rows):
        token, member = divmod(first + row, group)
        given, scaled = query[segment[FIRST_TOKEN] + token, head * group + member], queries[row]
        for at in range(size):
            scaled[at] = widen(given[at]) * numbers[0]
        _zero(scores[row, begin : end + LANES])
        _zero(sums[row])
    for block in range(begin, end, LANES):
        keys = (source if block + LANES <= segment[SHARED] else own) + block * size
        _multiply(rows, scores, queries, stored, (block, 0, keys), size, LANES)
    for row in range(rows):
        high = segment[START] + (first + row) // group + 1
        low = max(0, high - window)
        totals[row] = _exponentiate(scores[row, low:high], numbers[1])
        _zero(scores[row, begin:low])
        _zero(scores[row, high:end])
    values = call[SLOTS] * call[KEY_HEADS] * plane
    middle = min(max(begin, segment[SHARED]), end)
    for base, low, high in ((source, begin, middle), (own, middle, end)):
        for column in range(0, size, LANES):
            starts = (column, low, values + base + low * size + column)
            _multiply(rows, sums, scores, stored, starts, high - low, size)
    for row in range(rows):
        token, member = divmod(first + row, group)
        result, summed = out[segment[FIRST_TOKEN] + token, head * group + member], sums[row]
        inverse = np.float32(1) / totals[row]
        for at in range(size):
            result[at] = narrow(summed[at] * inverse, result)


@_compiled
def _zero(values: Any) -> None:
    for at in range(len(values)):
        values[at] = 0


@_compiled
def _work(call: Any, dtype: Any) -> None:
    """One thread's part. All walk the same list of tasks, and do those whose ticket they draw."""
    size, key_heads = call[SIZE], call[KEY_HEADS]
    query = carray(as_pointer(call[QUERY]), (call[TOKENS], call[HEADS], size), dtype)
    out = carray(as_pointer(call[OUT]), query.shape, dtype)
    key = carray(as_pointer(call[KEY]), (call[TOKENS], key_heads, size), dtype)
    value = carray(as_pointer(call[VALUE]), key.shape, dtype)
    stored = carray(
        as_pointer(call[CACHE]), 2 * call[SLOTS] * key_heads * call[WIDTH] * size, dtype
    )
    table = carray(as_pointer(call[TABLE]), (call[SEGMENTS], 6), np.int64)
    arrays = query, out, stored, carray(as_pointer(call[NUMBERS]), 2, np.float32)
    scratch = (
        np.zeros((_TILE, size), np.float32),
        np.zeros((_TILE, call[WIDTH] + LANES), np.float32),
        np.zeros((_TILE, size), np.float32),
        np.zeros(_TILE, np.float32),
    )

    task, mine, eldest = 0, take_ticket(call), 0
    while eldest < len(table):
        end = eldest + 1
        while end < len(table) and table[end, SOURCE] == table[eldest, SOURCE]:
            end += 1
        count = table[eldest, COUNT] * (call[HEADS] // key_heads)
        # A single token is stored by the task that attends from it, which saves a phase.
        single = table[eldest, COUNT] == 1
        step = count if single or call[PHASE] == STORE else _QUERIES_PER_TICKET
        for head in range(key_heads):
            for first in range(0, count, step):
                if task == mine:
                    for segment in table[eldest:end]:
                        if single == (call[PHASE] == ATTEND):
                            _store(call, segment, head, key, value, stored)
                        if call[PHASE] == ATTEND:
                            for tile in range(first, min(count, first + step), _TILE):
                                _attend(call, segment, head, tile, arrays, scratch)
                    mine = take_ticket(call)
                task += 1
        eldest = end


def _work_bfloat16(call: Any) -> None:
    _work(carray(call, WINDOW + 1, np.int64), np.uint16)


def _work_float32(call: Any) -> None:
    _work(carray(call, WINDOW + 1, np.int64), np.float32)


@cache
def thread_function(is_bfloat16: bool) -> Any:
    """Compiled on first use, and kept on disk where a folder can be written."""
    work, signature = _work_bfloat16 if is_bfloat16 else _work_float32, types.void(types.voidptr)
    try:
        return numba.cfunc(signature, cache=True)(work)
    except RuntimeError:
        return numba.cfunc(signature)(work)
