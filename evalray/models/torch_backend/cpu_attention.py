"""Causal attention on a CPU over rows of different lengths, summed in float32.

torch's CPU attention pads, and is slow for a single query. This kernel reads each row's own length
and nothing more. Keys are stored in blocks of [head size, LANES positions], so that scores and
outputs are the same small matrix product. Some processors multiply two bfloat16 numbers in each
lane at once. There the cache interleaves a product's rows in pairs, and the attention weights are
rounded to bfloat16, as flash attention's are.

`KernelPlan` runs `_work` on torch's own OpenMP threads. The intrinsics at the end are the few
operations that numba cannot express or vectorise by itself. numba has no bfloat16, so such arrays
are uint16: the upper half of a float32.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, cast

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from torch import Tensor

from evalray.models.torch_backend.attention import LayerAttention, SequenceSlice, SlotCache

_FEATURES = llvmlite.binding.get_host_cpu_features()
# Columns of a product tile: six rows of them just fill the vector registers.
LANES = 64 if _FEATURES.get("avx512f") else 16
_BFLOAT16_FACTOR = np.uint16 if _FEATURES.get("avx512bf16") else np.float32

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(_F32, LANES)

# The columns of the table of segments. A segment's first SHARED positions are read from the slot
# SOURCE, which holds the same prompt; those with one source are neighbours in the table, so that
# the prompt comes from memory once.
FIRST_TOKEN, COUNT, SLOT, START, SOURCE, SHARED = range(6)
# The call is one array of integers, since OpenMP passes a thread one pointer.
(NEXT_TASK, PHASE, QUERY, KEY, VALUE, OUT, CACHE, TABLE, NUMBERS) = range(9)
(SEGMENTS, TOKENS, HEADS, KEY_HEADS, SIZE, SLOTS, WIDTH, WINDOW) = range(9, 17)
STORE, ATTEND = 0, 1

_TILE = 6
_SMALL_TILE = 3
_QUERIES_PER_TASK = 8 * _TILE
_LOG2_E = np.float32(math.log2(math.e))
# Taylor's series of 2 ** x, highest power first: within float32's rounding for |x| <= 1/2.
_EXP2 = tuple(np.float32(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))


def kernel_suits(head_size: int, dtype: torch.dtype) -> bool:
    known = dtype in (torch.float32, torch.bfloat16)
    return known and head_size % LANES == 0 and _in_parallel() is not None


class KernelPlan:
    """Reads prompts and takes steps alike. Its cache has a layout that no other plan can read."""

    def __init__(self, segments: Sequence[SequenceSlice], cache: SlotCache) -> None:
        # The kernel checks no index.
        assert cache.width % LANES == 0
        assert all(s.slot < cache.slots and s.start + s.count <= cache.width for s in segments)
        self._cache = cache
        cache.grain = LANES
        firsts = accumulate((segment.count for segment in segments), initial=0)
        rows = [
            (first, s.count, s.slot, s.start, *(s.shares or (s.slot, 0)))
            for first, s in zip(firsts, segments, strict=False)
        ]
        self._table = np.array(sorted(rows, key=lambda row: row[SOURCE]), np.int64)
        self._tokens = sum(segment.count for segment in segments)
        self._most = max(segment.count for segment in segments)

    def attend(self, rule: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self._cache.layer(rule.layer, key)
        _, heads, tokens, size = query.shape
        assert tokens == self._tokens
        assert size % LANES == 0
        assert key.shape == value.shape == (1, stored.shape[2], tokens, stored.shape[4])
        assert query.dtype == key.dtype == value.dtype == stored.dtype
        query, key, value = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        out = torch.empty_like(query)
        numbers = np.array([rule.scale, rule.softcap or 0], np.float32)
        addresses = [tensor.data_ptr() for tensor in (query, key, value, out, stored)]
        addresses += [self._table.ctypes.data, numbers.ctypes.data]
        sizes = [len(self._table), tokens, heads, key.shape[2], size]
        sizes += [self._cache.slots, self._cache.width, rule.window or 0]
        work = _thread_function(query.dtype == torch.bfloat16).address
        only_steps = self._most * (heads // key.shape[2]) <= _QUERIES_PER_TASK
        for phase in (ATTEND,) if only_steps else (STORE, ATTEND):
            call = np.array([0, phase, *addresses, *sizes], np.int64)
            _in_parallel()(work, call.ctypes.data, torch.get_num_threads(), 0)
        return out


@cache
def _in_parallel() -> Any:
    """OpenMP's entry point in torch's library. A second pool of threads would fight torch's."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
    return function


@cache
def _thread_function(is_bfloat16: bool) -> Any:
    """Compiled on first use, and kept on disk where a folder can be written."""
    work, signature = _work_bfloat16 if is_bfloat16 else _work_float32, types.void(types.voidptr)
    try:
        return numba.cfunc(signature, cache=True)(work)
    except RuntimeError:
        return numba.cfunc(signature)(work)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Sums may be reordered, so that they vectorise; NaN keeps its meaning."""
    options: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    return cast(Callable[..., Any], numba.njit(**options)(function))


@_compiled
def _exponentiate(scores: Any, weights: Any, scale: float, softcap: float) -> Any:
    """Softmax into `weights`, but for the division by the sum, which is returned."""
    if softcap:
        for at in range(len(scores)):
            scores[at] = math.tanh(scores[at] * scale / softcap)
    factor = (softcap if softcap else scale) * _LOG2_E
    top = np.float32(-3e38)
    for at in range(len(scores)):
        top = _largest(top, scores[at])
    total = np.float32(0)
    for at in range(len(scores)):
        power = (scores[at] - top) * factor
        power = np.float32(-100) if power < np.float32(-100) else power
        whole = np.floor(power + np.float32(0.5))
        x = power - whole
        series = ((_EXP2[0] * x + _EXP2[1]) * x + _EXP2[2]) * x + _EXP2[3]
        series = ((series * x + _EXP2[4]) * x + _EXP2[5]) * x + _EXP2[6]
        weight = _narrow(series * _power_of_two(whole), weights)
        weights[at] = weight
        total += _widen(weight)
    return total


@_compiled
def _multiply(
    rows: int, out: Any, left: Any, right: Any, starts: Any, depth: int, stride: int
) -> None:
    if rows > _SMALL_TILE:
        _add_product(_TILE, out, left, right, starts, depth, stride)
    else:
        _add_product(_SMALL_TILE, out, left, right, starts, depth, stride)


@_compiled
def _store(call: Any, segment: Any, head: int, arrays: Any, is_paired: bool) -> None:
    key, value, stored = arrays
    size, plane = call[SIZE], call[WIDTH] * call[SIZE]
    keys = (segment[SLOT] * call[KEY_HEADS] + head) * plane
    values = keys + call[SLOTS] * call[KEY_HEADS] * plane
    for offset in range(segment[COUNT]):
        token, position = segment[FIRST_TOKEN] + offset, segment[START] + offset
        block, lane = stored[keys + position // LANES * LANES * size :], position % LANES
        new_key, new_value = key[token, head], value[token, head]
        if not is_paired:
            column, row = block[lane:], stored[values + position * size :]
            for at in range(size):
                column[at * LANES] = new_key[at]
            for at in range(size):
                row[at] = new_value[at]
            continue
        column, row = block[2 * lane :], stored[values + (position - position % 2) * size :]
        for at in range(0, size, 2):
            column[at * LANES], column[at * LANES + 1] = new_key[at], new_key[at + 1]
        if position % 2:
            for at in range(size):
                row[2 * at + 1] = new_value[at]
        else:
            # A NaN that was left in the pair's other half would spoil the product.
            for at in range(size):
                row[2 * at], row[2 * at + 1] = new_value[at], 0


@_compiled
def _attend(call: Any, segment: Any, head: int, first: int, arrays: Any, scratch: Any) -> None:
    """A tile of one key head's queries, which are numbered by token and then by query head."""
    query, out, stored, numbers = arrays
    queries, scores, weights, sums, totals = scratch
    pair = 4 // queries.itemsize
    size, plane, group = call[SIZE], call[WIDTH] * call[SIZE], call[HEADS] // call[KEY_HEADS]
    rows = min(_TILE, segment[COUNT] * group - first)
    window = call[WINDOW] if call[WINDOW] else call[WIDTH]
    begin = max(0, segment[START] + first // group + 1 - window) // LANES * LANES
    end = segment[START] + (first + rows - 1) // group + 1
    own = (segment[SLOT] * call[KEY_HEADS] + head) * plane
    source = (segment[SOURCE] * call[KEY_HEADS] + head) * plane

    for row in range(rows):
        token, member = divmod(first + row, group)
        given, factors = query[segment[FIRST_TOKEN] + token, head * group + member], queries[row]
        for at in range(size):
            factors[at] = _narrow(_widen(given[at]), factors)
        _zero(scores[row, begin : end + LANES])
        _zero(sums[row])
    for block in range(begin, end, LANES):
        keys = (source if block + LANES <= segment[SHARED] else own) + block * size
        _multiply(rows, scores, queries, stored, (block, 0, keys), size, LANES)
    for row in range(rows):
        high = segment[START] + (first + row) // group + 1
        low = max(0, high - window)
        seen, weighed = scores[row, low:high], weights[row, low:high]
        totals[row] = _exponentiate(seen, weighed, numbers[0], numbers[1])
        _zero(weights[row, begin:low])
        _zero(weights[row, high : end + 1])
    values = call[SLOTS] * call[KEY_HEADS] * plane
    middle = min(max(begin, segment[SHARED]), end) // pair * pair
    for base, low, high in ((source, begin, middle), (own, middle, end)):
        for column in range(0, size, LANES):
            starts = (column, low, values + base + low * size + column * pair)
            _multiply(rows, sums, weights, stored, starts, high - low, size)
    for row in range(rows):
        token, member = divmod(first + row, group)
        result, summed = out[segment[FIRST_TOKEN] + token, head * group + member], sums[row]
        inverse = np.float32(1) / totals[row]
        for at in range(size):
            result[at] = _narrow(summed[at] * inverse, result)


@_compiled
def _zero(values: Any) -> None:
    for at in range(len(values)):
        values[at] = 0


@_compiled
def _work(call: Any, dtype: Any, factor: Any) -> None:
    """One thread's part. All walk the same list of tasks, and do those that they claim.

    `factor` is the type in which queries and weights are multiplied.
    """
    size, key_heads, group = call[SIZE], call[KEY_HEADS], call[HEADS] // call[KEY_HEADS]
    query = carray(_as_pointer(call[QUERY]), (call[TOKENS], call[HEADS], size), dtype)
    out = carray(_as_pointer(call[OUT]), query.shape, dtype)
    key = carray(_as_pointer(call[KEY]), (call[TOKENS], key_heads, size), dtype)
    value = carray(_as_pointer(call[VALUE]), key.shape, dtype)
    stored = carray(
        _as_pointer(call[CACHE]), 2 * call[SLOTS] * key_heads * call[WIDTH] * size, dtype
    )
    table = carray(_as_pointer(call[TABLE]), (call[SEGMENTS], 6), np.int64)
    arrays = query, out, stored, carray(_as_pointer(call[NUMBERS]), 2, np.float32)
    scratch = (
        np.zeros((_TILE, size), factor),
        np.zeros((_TILE, call[WIDTH] + LANES), np.float32),
        np.zeros((_TILE, call[WIDTH] + LANES), factor),
        np.zeros((_TILE, size), np.float32),
        np.zeros(_TILE, np.float32),
    )

    new, is_paired = (key, value, stored), scratch[0].itemsize == 2

    task, mine, leader = 0, _claim_task(call), 0
    while leader < len(table):
        end = leader + 1
        while end < len(table) and table[end, SOURCE] == table[leader, SOURCE]:
            end += 1
        most = table[leader:end, COUNT].max() * group
        step = most if call[PHASE] == STORE else _QUERIES_PER_TASK
        for head in range(key_heads):
            for first in range(0, most, step):
                if task == mine:
                    for segment in table[leader:end]:
                        count = segment[COUNT] * group
                        # What one task attends from is stored by that task, which saves a phase.
                        if first == 0 and (count <= _QUERIES_PER_TASK) == (call[PHASE] == ATTEND):
                            _store(call, segment, head, new, is_paired)
                        if call[PHASE] == ATTEND:
                            for tile in range(first, min(count, first + step), _TILE):
                                _attend(call, segment, head, tile, arrays, scratch)
                    mine = _claim_task(call)
                task += 1
        leader = end


def _work_bfloat16(call: Any) -> None:
    _work(carray(call, WINDOW + 1, np.int64), np.uint16, _BFLOAT16_FACTOR)


def _work_float32(call: Any) -> None:
    _work(carray(call, WINDOW + 1, np.int64), np.float32, np.float32)


def _intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Callers leave out the first argument, which is numba's typing context."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(typer))


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, LANES)(None))


def _load_floats(builder: Any, pointer: Any, is_half: bool) -> Any:
    kind = ir.VectorType(_I16, LANES) if is_half else _FLOATS
    loaded = builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)
    if not is_half:
        return loaded
    wide = builder.zext(loaded, ir.VectorType(_I32, LANES))
    return builder.bitcast(builder.shl(wide, _splat(builder, _I32(16))), _FLOATS)


def _add_singles(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=["contract"])


def _add_pairs(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """AVX-512's dot product of pairs, on each of the four registers that the vectors take."""
    register, pairs = ir.VectorType(_F32, 16), ir.VectorType(_I32, 16)
    kind = ir.FunctionType(register, [register, pairs, pairs])
    dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")

    def lanes(first: Any, second: Any, start: int, count: int) -> Any:
        places = ir.VectorType(_I32, count)(list(range(start, start + count)))
        return builder.shuffle_vector(first, second, places)

    parts = []
    for start in range(0, LANES, 16):
        own, *factors = (lanes(one, one, start, 16) for one in (total, left, right))
        parts.append(builder.call(dot, [own, *(builder.bitcast(one, pairs) for one in factors)]))
    return lanes(lanes(parts[0], parts[1], 0, 32), lanes(parts[2], parts[3], 0, 32), 0, LANES)


@_intrinsic
def _add_product(
    _: Any, rows: Any, out: Any, left: Any, right: Any, starts: Any, depth: Any, stride: Any
) -> Any:
    """out[:rows, o:o + LANES] += left[:rows, l:l + depth] @ R, where (o, l, r) = starts.

    Row k of R is the LANES numbers at right[r + k * stride]. `rows` must be a constant. If
    `left` is bfloat16, each two rows of R are interleaved, and an odd depth is rounded up.
    """
    if not isinstance(rows, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [
            context.make_array(signature.args[at])(context, builder, values[at]) for at in (1, 2, 3)
        ]
        offsets = cgutils.unpack_tuple(builder, values[4])
        outs, lefts, rights = (
            builder.gep(a.data, [o]) for a, o in zip(arrays, offsets, strict=True)
        )

        def row_of(start: Any, array: Any, row: int) -> Any:
            return builder.gep(
                start, [builder.mul(builder.extract_value(array.shape, 1), _I64(row))]
            )

        tile = range(rows.literal_value)
        targets = [row_of(outs, arrays[0], row) for row in tile]
        factors = [row_of(lefts, arrays[1], row) for row in tile]
        sums = [
            cgutils.alloca_once_value(builder, _load_floats(builder, at, False)) for at in targets
        ]
        is_paired = left.dtype == types.uint16
        add, step = (_add_pairs, _I64(2)) if is_paired else (_add_singles, _I64(1))
        with cgutils.for_range_slice(builder, _I64(0), values[5], step) as (index, _):
            at = builder.gep(rights, [builder.mul(index, values[6])])
            # A pair of bfloat16 is moved about as the one float32 whose room it takes.
            vector = _load_floats(builder, at, right.dtype == types.uint16 and not is_paired)
            for total, factor in zip(sums, factors, strict=True):
                own = builder.bitcast(builder.gep(factor, [index]), _F32.as_pointer())
                scalar = _splat(builder, builder.load(own, align=2))
                builder.store(add(builder, builder.load(total), scalar, vector), total)
        for total, target in zip(sums, targets, strict=True):
            builder.store(
                builder.load(total), builder.bitcast(target, _FLOATS.as_pointer()), align=4
            )

    triple = types.UniTuple(types.int64, 3)
    return types.none(rows, out, left, right, triple, types.int64, types.int64), generate


@_intrinsic
def _widen(_: Any, stored: Any) -> Any:
    """An array's element as a float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if stored == types.float32:
            return values[0]
        return builder.bitcast(builder.shl(builder.zext(values[0], _I32), _I32(16)), _F32)

    return types.float32(stored), generate


@_intrinsic
def _narrow(_: Any, value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to the nearest even."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if like.dtype == types.float32:
            return values[0]
        bits = builder.bitcast(values[0], _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        is_nan = builder.fcmp_unordered("uno", values[0], values[0])
        return builder.select(is_nan, _I16(0x7FC0), builder.trunc(rounded, _I16))

    return like.dtype(types.float32, like), generate


@_intrinsic
def _power_of_two(_: Any, whole: Any) -> Any:
    """2 ** whole, for a whole float32 from -126 to 127."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Adding 2 ** 23 moves the biased exponent into the lowest bits.
        bits = builder.bitcast(builder.fadd(values[0], _F32(2.0**23 + 127)), _I32)
        return builder.bitcast(builder.shl(bits, _I32(23)), _F32)

    return types.float32(types.float32), generate


@_intrinsic
def _largest(_: Any, first: Any, second: Any) -> Any:
    """`max`, in the form that LLVM vectorises in a loop. It passes over NaN."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.module.declare_intrinsic(
            "llvm.maxnum", [_F32], ir.FunctionType(_F32, [_F32] * 2)
        )
        return builder.call(function, values, fastmath=["nnan", "nsz"])

    return types.float32(types.float32, types.float32), generate


@_intrinsic
def _claim_task(_: Any, counter: Any) -> Any:
    """counter[0], which goes up by one, atomically."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), generate


@_intrinsic
def _as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate
