"""A vector of 16 float32 lanes. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

The width is the same everywhere, so sums across lanes have the same order on every processor.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from tf_actor.workers.kernels.cpu.compiler import FLOATS, HALVES, INTS, LONGS, helper, primitive

LANES = 16
HALF_MAX = 65504.0
INFINITY = float("inf")

Vector: TypeAlias = Any
Value: TypeAlias = Any
Builder: TypeAlias = Any

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
F16, F32 = ir.HalfType(), ir.FloatType()
_FLOAT_LANES, _INT_LANES = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_HALF_LANES = ir.VectorType(F16, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_LANES)


VECTOR = _VectorType()


def emit_call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_splat(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)([0] * lanes))


def emit_load(builder: Builder, pointer: Value, vector_type: Any) -> Value:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=2)


def emit_store(builder: Builder, pointer: Value, vector: Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=2)


def emit_fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return emit_call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def _emit_first_lanes(builder: Builder, count: Value) -> Value:
    lanes = _INT_LANES(list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, I32)))


def _emit_larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_fold_lanes(builder: Builder, vector: Value, combine: Any) -> Value:
    """Combine the two halves, then the halves of that, down to one lane."""
    while (half := vector.type.count // 2) >= 1:
        low, high = (
            builder.shuffle_vector(vector, vector, ir.VectorType(I32, half)(list(range(first, first + half))))
            for first in (0, half)
        )
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


def _register_operators() -> None:
    arithmetic = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}
    for symbol, name in arithmetic.items():
        primitive(VECTOR(VECTOR, VECTOR), symbol)(
            lambda builder, a, b, name=name: getattr(builder, name)(a, b)
        )
    for pointer in (FLOATS, HALVES, INTS, LONGS):
        primitive(pointer(pointer, types.int64), operator.add)(lambda builder, p, n: builder.gep(p, [n]))


_register_operators()


@primitive(HALVES(FLOATS))
def as_halves(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, ir.IntType(16).as_pointer())


@primitive(VECTOR(types.float32))
def splat(builder: Builder, scalar: Value) -> Value:
    return emit_splat(builder, scalar)


@primitive(VECTOR(FLOATS))
def load(builder: Builder, pointer: Value) -> Value:
    return emit_load(builder, pointer, _FLOAT_LANES)


@primitive(types.void(FLOATS, VECTOR))
def store(builder: Builder, pointer: Value, vector: Value) -> None:
    emit_store(builder, pointer, vector)


@primitive(types.void(HALVES, VECTOR))
def _store_rounded(builder: Builder, pointer: Value, vector: Value) -> None:
    emit_store(builder, pointer, builder.fptrunc(vector, _HALF_LANES))


@primitive(types.float32(HALVES))
def load_half(builder: Builder, pointer: Value) -> Value:
    return builder.fpext(emit_load(builder, pointer, F16), F32)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once."""
    return emit_fma(builder, a, b, c)


@primitive(VECTOR(VECTOR, VECTOR))
def larger(builder: Builder, a: Value, b: Value) -> Value:
    """The larger of each pair, or `b` where one is NaN."""
    return _emit_larger(builder, a, b)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def where_at_least(builder: Builder, a: Value, floor: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">=", a, floor), then, otherwise)


@primitive(VECTOR(VECTOR, types.int64, types.float32))
def keep_first(builder: Builder, vector: Value, count: Value, fill: Value) -> Value:
    """The first `count` lanes, and `fill` in the rest."""
    return builder.select(_emit_first_lanes(builder, count), vector, emit_splat(builder, fill))


@primitive(types.float32(VECTOR))
def lane_sum(builder: Builder, vector: Value) -> Value:
    return _emit_fold_lanes(builder, vector, builder.fadd)


@primitive(types.float32(VECTOR))
def lane_max(builder: Builder, vector: Value) -> Value:
    return _emit_fold_lanes(builder, vector, lambda a, b: _emit_larger(builder, a, b))


@primitive(VECTOR(FLOATS, types.int64))
def _load_masked(builder: Builder, pointer: Value, count: Value) -> Value:
    arguments = pointer, I32(4), _emit_first_lanes(builder, count), _FLOAT_LANES(None)
    return emit_call(builder, "llvm.masked.load.v16f32.p0", _FLOAT_LANES, *arguments)


@primitive(types.void(FLOATS, VECTOR, types.int64))
def _store_masked(builder: Builder, pointer: Value, vector: Value, count: Value) -> None:
    arguments = vector, pointer, I32(4), _emit_first_lanes(builder, count)
    emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)


@primitive(VECTOR(VECTOR))
def _low_bits_as_exponent(builder: Builder, vector: Value) -> Value:
    shifted = builder.shl(builder.bitcast(vector, _INT_LANES), _INT_LANES([23] * LANES))
    return builder.bitcast(shifted, _FLOAT_LANES)


@primitive(VECTOR(VECTOR))
def power_of_two_below(builder: Builder, vector: Value) -> Value:
    """The greatest that is at most a lane's magnitude."""
    exponents = builder.and_(builder.bitcast(vector, _INT_LANES), _INT_LANES([0x7F80_0000] * LANES))
    return builder.bitcast(exponents, _FLOAT_LANES)


@primitive(types.void(HALVES, types.int64, types.int64))
def store_byte(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    octet = ir.IntType(8)
    target = builder.gep(builder.bitcast(pointer, octet.as_pointer()), [index])
    builder.store(builder.trunc(value, octet), target)


@primitive(types.float32(types.int64))
def float_from_bits(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@helper
def load_first(pointer: Any, count: int) -> Vector:
    """Read at most `count` lanes. The rest are zero."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count)


@helper
def store_first(pointer: Any, vector: Vector, count: int) -> None:
    if count >= LANES:
        store(pointer, vector)
    else:
        _store_masked(pointer, vector, count)


@helper
def store_halves(pointer: Any, vector: Vector) -> None:
    """Round to float16, saturating instead of overflowing."""
    top = splat(HALF_MAX)
    _store_rounded(pointer, larger(splat(-HALF_MAX), where_at_least(vector, top, top, vector)))


@helper
def exp(x: Vector) -> Vector:
    """For x up to 88, within about 2 ulp. Exactly 1 at 0, and exactly 0 below -87."""
    # Adding 1.5 * 2**23 rounds to an integer, which lands in the low bits with float32's bias of 127.
    rounder = splat(12582912.0 + 127.0)
    biased = fma(x, splat(1.4426950408889634), rounder)
    power = biased - rounder
    rest = fma(power, splat(-0.693359375), x)  # ln 2 in two parts, the first exact in few bits
    rest = fma(power, splat(2.1219444005469057e-4), rest)
    series = fma(splat(1 / 720), rest, splat(1 / 120))
    series = fma(series, rest, splat(1 / 24))
    series = fma(series, rest, splat(1 / 6))
    series = fma(series, rest, splat(1 / 2))
    series = fma(series, rest, splat(1.0))
    series = fma(series, rest, splat(1.0))
    return where_at_least(x, splat(-87.0), series * _low_bits_as_exponent(biased), splat(0.0))
