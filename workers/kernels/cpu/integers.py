"""The product of `Encoding.INT4`, in integers, which a processor multiplies several times as fast as floats.

Each group of a row's inputs is rounded to bytes, by its own largest value. A group's sum is then exact, and the
sums are scaled and added in order. So neither the other rows nor the instruction set change a bit.

A rounded group is its 32 bytes, its float32 scale, and a word that cancels the zero point of the weights.
A panel's group is its scales, then eight steps: the codes of four inputs for each of 16 columns, where columns
c and c + 16 share a byte.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tf_actor.protocol.families.formats import INT4_GROUP
from tf_actor.workers.kernels.cpu import floats, tile
from tf_actor.workers.kernels.cpu.compiler import (
    CPU_FEATURES,
    FLOATS,
    ON_ARM,
    Floats,
    Ints,
    Kernel,
    primitive,
)
from tf_actor.workers.kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    Builder,
    Value,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    fma,
    lane_max,
    lane_sum,
    larger,
    load_first,
    splat,
)
from tf_actor.workers.kernels.cpu.tile import PANEL, Operands

STEP_INPUTS = 4
GROUP_FLOATS = 10
_SCALE_AT, _CORRECTION_AT = 8, 9
_STEPS, _STEP_HALVES = INT4_GROUP // STEP_INPUTS, PANEL
_GROUP_HALVES = PANEL + _STEPS * _STEP_HALVES
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a float32 to an integer, which lands in its low bits."""
_LEAST_PEAK = 1e-30
_LINE_HALVES = 32

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_X86_INSTRUCTIONS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
_LANES = 4 if ON_ARM else 16 if "+avx512bw" in CPU_FEATURES.split(",") else 8
_VECTOR_REGISTER = "w" if ON_ARM else "v"


@primitive(types.void(FLOATS, VECTOR))
def _store_low_bytes(builder: Builder, pointer: Value, vector: Value) -> None:
    words = builder.bitcast(vector, ir.VectorType(I32, LANES))
    emit_store(builder, pointer, builder.trunc(words, ir.VectorType(_I8, LANES)))


@primitive(types.void(FLOATS, types.float32))
def _store_low_half(builder: Builder, pointer: Value, value: Value) -> None:
    emit_store(builder, pointer, builder.and_(builder.bitcast(value, I32), I32(0xFFFF)))


@Kernel
def round_rows(
    item: int,
    scratch: Floats,
    rows: int,
    x: Floats,
    x_part_stride: int,
    x_stride: int,
    width: int,
    sources: Ints,
    gathering: int,
    out: Floats,
    out_stride: int,
) -> None:
    """An item is a part of a row."""
    part, row = item // rows, item % rows
    source = x + (part * x_part_stride + (sources[row] if gathering else row) * x_stride)
    target, zero, rounder = out + item * out_stride, splat(0.0), splat(_ROUNDER)
    for at in range(0, width, INT4_GROUP):
        low, high = load_first(source + at, width - at), load_first(source + (at + LANES), width - at - LANES)
        sizes = larger(larger(low, zero - low), larger(high, zero - high))
        peak = lane_max(larger(sizes, splat(_LEAST_PEAK)))
        low, high = fma(low, splat(127 / peak), rounder), fma(high, splat(127 / peak), rounder)
        total = lane_sum((low - rounder) + (high - rounder))
        _store_low_bytes(target, low)
        _store_low_bytes(target + LANES // 4, high)
        target[_SCALE_AT] = peak * (1 / 127) + 0 * total  # so that a NaN is not lost
        _store_low_half(target + _CORRECTION_AT, _ROUNDER - 8 * total)
        target = target + GROUP_FLOATS


def _emit_pair_sums(builder: Builder, values: Value) -> Value:
    half = values.type.count // 2
    evens, odds = (
        builder.shuffle_vector(values, values, ir.VectorType(I32, half)(list(range(first, 2 * half, 2))))
        for first in (0, 1)
    )
    return builder.add(evens, odds)


def _emit_pair_products(builder: Builder, codes: Value, inputs: Value) -> Value:
    """Multiply unsigned bytes by signed ones, and add neighbours, in 16 bits."""
    if _LANES in _X86_INSTRUCTIONS:
        return emit_call(
            builder, _X86_INSTRUCTIONS[_LANES][0], ir.VectorType(_I16, 2 * _LANES), codes, inputs
        )
    wide = ir.VectorType(_I16, 4 * _LANES)
    return _emit_pair_sums(builder, builder.mul(builder.sext(codes, wide), builder.sext(inputs, wide)))


def _emit_column_sums(builder: Builder, halves: Value) -> Value:
    """A column's two 16-bit sums cannot overflow: each is at most 32 codes of 8, times inputs of 127."""
    if _LANES in _X86_INSTRUCTIONS:
        ones = halves.type([1] * 2 * _LANES)
        words = emit_call(builder, _X86_INSTRUCTIONS[_LANES][1], ir.VectorType(I32, _LANES), halves, ones)
    else:
        words = _emit_pair_sums(builder, builder.sext(halves, ir.VectorType(I32, 2 * _LANES)))
    return builder.sitofp(words, ir.VectorType(F32, _LANES))


def _emit_word(builder: Builder, group: Value, index: int, element: ir.IntType) -> Value:
    """Repeat a word of a rounded group in every lane."""
    words = emit_splat(builder, emit_load(builder, builder.gep(group, [I64(index)]), I32), _LANES)
    return builder.bitcast(words, ir.VectorType(element, _LANES * 32 // element.width))


def _emit_codes(builder: Builder, step: Value, columns: range) -> list[Value]:
    octets, halves = ir.VectorType(_I8, 4 * _LANES), ir.VectorType(_I16, 2 * _LANES)
    codes = []
    for column in columns:
        low = emit_load(builder, builder.gep(step, [I64(column * STEP_INPUTS // 2)]), halves)
        high = builder.lshr(low, halves([4] * halves.count))
        codes += [
            builder.bitcast(builder.and_(each, halves([0x0F0F] * halves.count)), octets)
            for each in (low, high)
        ]
    return codes


def _emit_pinned(builder: Builder, sums: Value) -> Value:
    """Empty assembly hides a sum from LLVM, which would regroup a group's additions and run out of registers."""
    constraints = f"={_VECTOR_REGISTER},0"
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", constraints, [sums], side_effect=True)


def _emit_group(
    builder: Builder, groups: list[Value], weights: Value, columns: range
) -> Iterator[tuple[Value, Value]]:
    """Yield a group's exact sums with their scales: for each row, two vectors for each of `columns`."""
    sums = [[_emit_word(builder, group, _CORRECTION_AT, _I16)] * 2 * len(columns) for group in groups]
    for step in range(_STEPS):
        codes = _emit_codes(builder, builder.gep(weights, [I64(PANEL + step * _STEP_HALVES)]), columns)
        for group, own in zip(groups, sums, strict=True):
            inputs = _emit_word(builder, group, step, _I8)
            for at, each in enumerate(codes):
                own[at] = _emit_pinned(
                    builder, builder.add(own[at], _emit_pair_products(builder, each, inputs))
                )
    scales = [each for column in columns for each in floats.load_bfloat16(builder, weights, column, _LANES)]
    for group, own in zip(groups, sums, strict=True):
        row_scale = emit_splat(builder, builder.load(builder.gep(group, [I64(_SCALE_AT)])), _LANES)
        for halves, scale in zip(own, scales, strict=True):
            yield _emit_column_sums(builder, halves), builder.fmul(scale, row_scale)


def _emit_pass(builder: Builder, given: Operands, count: int, span: range) -> None:
    columns, passes, vector = span[::_LANES], LANES // len(span), ir.VectorType(F32, _LANES)
    starts = tile.row_starts(builder, given.out, given.out_stride, count)
    targets = [
        builder.gep(start, [I64(at + half)]) for start in starts for at in columns for half in (0, LANES)
    ]
    totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in targets]
    sources = tile.row_starts(builder, given.a, given.a_stride, count)
    group_count = tile.emit_count_groups(builder, given.depth, I64(INT4_GROUP))
    share = builder.udiv(I64(_GROUP_HALVES // passes), given.sharers)
    fetched = builder.gep(
        given.ahead, [builder.mul(builder.mul(group_count, share), I64(span.start // len(span)))]
    )
    with cgutils.for_range(builder, group_count) as loop:
        wanted = builder.gep(fetched, [builder.mul(loop.index, share)])
        for line in range(0, _GROUP_HALVES // passes, _LINE_HALVES):
            tile.emit_prefetch(builder, builder.gep(wanted, [I64(line)]), once=passes == 1)
        groups = [builder.gep(source, [builder.mul(loop.index, I64(GROUP_FLOATS))]) for source in sources]
        weights = builder.gep(given.panel, [builder.mul(loop.index, I64(_GROUP_HALVES))])
        for total, (exact, scale) in zip(totals, _emit_group(builder, groups, weights, columns), strict=True):
            builder.store(emit_fma(builder, exact, scale, builder.load(total)), total)
    for total, target in zip(totals, targets, strict=True):
        emit_store(builder, target, builder.load(total))


INT4 = tile.define_product("int4", _emit_pass, tile_rows=2 * tile.TILE_ROWS // 3)
"""Its tile is lower than that of floats, since unpacking takes registers too."""
