"""The few operations of the attention kernel that numba cannot express or vectorise by itself.

numba has no bfloat16, so such arrays are uint16: the upper half of a float32.
"""

from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Columns of a product tile: six rows of them just fill the vector registers.
LANES = 64 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 16

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(_F32, LANES)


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


@_intrinsic
def add_product(
    _: Any, rows: Any, out: Any, left: Any, right: Any, starts: Any, depth: Any, stride: Any
) -> Any:
    """out[:rows, o:o + LANES] += left[:rows, l:l + depth] @ R, where (o, l, r) = starts.

    Row k of R is the LANES numbers at right[r + k * stride]. `rows` must be a constant.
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
        with cgutils.for_range(builder, values[5]) as loop:
            at = builder.gep(rights, [builder.mul(loop.index, values[6])])
            vector = _load_floats(builder, at, right.dtype == types.uint16)
            for total, factor in zip(sums, factors, strict=True):
                scalar = _splat(builder, builder.load(builder.gep(factor, [loop.index])))
                product = builder.fmul(scalar, vector, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, target in zip(sums, targets, strict=True):
            builder.store(
                builder.load(total), builder.bitcast(target, _FLOATS.as_pointer()), align=4
            )

    triple = types.UniTuple(types.int64, 3)
    return types.none(rows, out, left, right, triple, types.int64, types.int64), generate


@_intrinsic
def widen(_: Any, stored: Any) -> Any:
    """An array's element as a float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if stored == types.float32:
            return values[0]
        return builder.bitcast(builder.shl(builder.zext(values[0], _I32), _I32(16)), _F32)

    return types.float32(stored), generate


@_intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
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
def power_of_two(_: Any, whole: Any) -> Any:
    """2 ** whole, for a whole float32 from -126 to 127."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Adding 2 ** 23 moves the biased exponent into the lowest bits.
        bits = builder.bitcast(builder.fadd(values[0], _F32(2.0**23 + 127)), _I32)
        return builder.bitcast(builder.shl(bits, _I32(23)), _F32)

    return types.float32(types.float32), generate


@_intrinsic
def largest(_: Any, first: Any, second: Any) -> Any:
    """`max`, in the form that LLVM vectorises in a loop. It passes over NaN."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.module.declare_intrinsic(
            "llvm.maxnum", [_F32], ir.FunctionType(_F32, [_F32] * 2)
        )
        return builder.call(function, values, fastmath=["nnan", "nsz"])

    return types.float32(types.float32, types.float32), generate


@_intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """counter[0], which goes up by one, atomically."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), generate


@_intrinsic
def as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate
