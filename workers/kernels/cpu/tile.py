"""The inner loop of matmul and attention: a few rows times a panel of 32 columns.

Lanes run across output columns, so each output is one chain of fused multiply-adds in depth order.
How many rows and lanes share the registers changes the speed, never the bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.kernels.cpu.compiler import CPU_FEATURES, CPU_NAME, FLOATS, HALVES, ON_ARM, primitive
from tf_actor.workers.kernels.cpu.simd import (
    F16,
    F32,
    I32,
    I64,
    LANES,
    Builder,
    Value,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

PANEL = 2 * LANES
_NOT_KEPT, _KEPT_IN_L2 = 0, 2

FP8_FACTOR, FP4_FACTOR = 2.0**8, 2.0**14
"""Their codes are read by moving their bits into a float16, which is too small by this. The scales make up for it."""

# Reads `lanes` columns from each half of a panel's row, starting at `column`, as float32.
RowLoader = Callable[[Builder, Value, int, int], tuple[Value, Value]]


def _registers() -> tuple[int, int]:
    """Lanes in one of the target's registers, and how many registers there are."""
    if ON_ARM:
        return 4, 32
    features = CPU_FEATURES.split(",")
    if "+avx512f" in features:
        return 16, 32
    if {"+avx2", "+fma", "+f16c"} <= set(features):
        return 8, 16
    raise OperatorError("The CPU back end needs AVX2 with FMA and F16C, or NEON. This processor has neither.")


_REGISTER_LANES, _REGISTERS = _registers()
TILE_ROWS = 3 * _REGISTERS // 8  # each has two sums, and those take three quarters of the registers


def _load_bfloat16(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    """Columns c and c + 16 share a 32-bit word, so one shift and one mask widen both."""
    words_type, floats_type = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)
    words = emit_load(builder, builder.gep(row, [I64(2 * column)]), words_type)
    low = builder.shl(words, words_type([16] * lanes))
    high = builder.and_(words, words_type([-(1 << 16)] * lanes))
    return builder.bitcast(low, floats_type), builder.bitcast(high, floats_type)


def _load_float16(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    def widen(first: int) -> Value:
        halves = emit_load(builder, builder.gep(row, [I64(first)]), ir.VectorType(F16, lanes))
        return builder.fpext(halves, ir.VectorType(F32, lanes))

    return widen(column), widen(column + LANES)


def _load_float32(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    def read(first: int) -> Value:
        return emit_load(builder, builder.gep(row, [I64(2 * first)]), ir.VectorType(F32, lanes))

    return read(column), read(column + LANES)


def _load_bytes(builder: Builder, row: Value, column: int, lanes: int) -> Value:
    return emit_load(builder, builder.gep(row, [I64(column // 2)]), ir.VectorType(ir.IntType(8), lanes))


def _load_int8(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    low, high = (_load_bytes(builder, row, first, lanes) for first in (column, column + LANES))
    return builder.sitofp(low, ir.VectorType(F32, lanes)), builder.sitofp(high, ir.VectorType(F32, lanes))


def _widen_small_floats(builder: Builder, codes: Value, shift: int, mask: int) -> Value:
    """Sign extension takes a code's top bit to the float16's."""
    lanes = codes.type.count
    words = ir.VectorType(ir.IntType(16), lanes)
    bits = builder.and_(
        builder.shl(builder.sext(codes, words), words([shift] * lanes)), words([mask] * lanes)
    )
    return builder.fpext(builder.bitcast(bits, ir.VectorType(F16, lanes)), ir.VectorType(F32, lanes))


def _load_fp8(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    low, high = (_load_bytes(builder, row, first, lanes) for first in (column, column + LANES))
    return _widen_small_floats(builder, low, 7, 0xBF80), _widen_small_floats(builder, high, 7, 0xBF80)


def _load_fp4(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    """Columns c and c + 16 share a byte."""
    high = _load_bytes(builder, row, column, lanes)
    low = builder.shl(high, high.type([4] * lanes))
    return _widen_small_floats(builder, low, 5, 0x8E00), _widen_small_floats(builder, high, 5, 0x8E00)


def _lanes_per_pass(rows: int) -> int:
    """The widest part of the panel whose sums stay in registers, beside its weights and one row's factor."""
    lanes = LANES
    while 2 * (rows + 1) * (lanes // _REGISTER_LANES) >= _REGISTERS:
        lanes //= 2
    return lanes


ONE_PASS_ROWS = max(rows for rows in range(1, TILE_ROWS + 1) if _lanes_per_pass(rows) == LANES)


def _define_product(
    load_row: RowLoader, row_halves: int, scaled: tuple[RowLoader, int] | None = None
) -> Callable[..., Any]:
    """Define `out[rows, 32] = a[rows, depth] @ panel[depth, 32]` for up to TILE_ROWS rows.

    With `resume`, the chains go on from what `out` holds. Meanwhile it prefetches, from `ahead` on and at an even
    pace, as much as the panel holds over `sharers`, so that calls which share a panel can share fetching the next.
    `scaled` is the loader and size of a row of scales that precedes the panel. The chains then start from zero,
    and `resume` adds their scaled sums to `out`.
    """
    whole = types.int64

    @primitive(types.void(FLOATS, whole, whole, HALVES, whole, FLOATS, whole, types.boolean, HALVES, whole))
    def product(
        builder: Builder,
        a: Value,
        a_stride: Value,
        rows: Value,
        panel: Value,
        depth: Value,
        out: Value,
        out_stride: Value,
        resume: Value,
        ahead: Value,
        sharers: Value,
    ) -> None:
        def emit_pass(count: int, column: int, lanes: int) -> None:
            vector = ir.VectorType(F32, lanes)
            targets = [
                builder.gep(start, [I64(column + half)])
                for start in _row_starts(builder, out, out_stride, count)
                for half in (0, LANES)
            ]
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in targets]
            if not scaled:
                _emit_resume(builder, resume, sums, targets)
            sources = _row_starts(builder, a, a_stride, count)
            pace = builder.udiv(builder.add(sharers, I64(row_halves * lanes // LANES - 1)), sharers)
            fetched = builder.gep(ahead, [builder.mul(builder.mul(depth, pace), I64(column // lanes))])
            with cgutils.for_range(builder, depth) as loop:
                offset = builder.mul(loop.index, I64(row_halves))
                wanted = builder.gep(fetched, [builder.mul(loop.index, pace)])
                _emit_prefetch(builder, wanted, once=count < TILE_ROWS and lanes == LANES)
                columns = load_row(builder, builder.gep(panel, [offset]), column, lanes)
                _emit_step(builder, [builder.gep(source, [loop.index]) for source in sources], columns, sums)
            if scaled:
                load_scales, scale_halves = scaled
                scales = load_scales(builder, builder.gep(panel, [I64(-scale_halves)]), column, lanes)
                _emit_scaling(builder, resume, scales * count, sums, targets)
            for total, target in zip(sums, targets, strict=True):
                emit_store(builder, target, builder.load(total))

        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
                lanes = _lanes_per_pass(count)
                for column in range(0, LANES, lanes):
                    emit_pass(count, column, lanes)

    return product


def _row_starts(builder: Builder, first: Value, stride: Value, count: int) -> list[Value]:
    return [builder.gep(first, [builder.mul(stride, I64(row))]) for row in range(count)]


def _emit_resume(builder: Builder, resume: Value, sums: list[Value], targets: list[Value]) -> None:
    with builder.if_then(resume):
        for total, target in zip(sums, targets, strict=True):
            builder.store(emit_load(builder, target, total.allocated_type), total)


def _emit_scaling(
    builder: Builder, resume: Value, scales: tuple[Value, ...], sums: list[Value], targets: list[Value]
) -> None:
    for scale, total, target in zip(scales, sums, targets, strict=True):
        before = builder.select(resume, emit_load(builder, target, scale.type), scale.type(None))
        builder.store(emit_fma(builder, builder.load(total), scale, before), total)


def _emit_step(
    builder: Builder, factors: list[Value], columns: tuple[Value, Value], sums: list[Value]
) -> None:
    for row, pointer in enumerate(factors):
        factor = emit_splat(builder, builder.load(pointer), columns[0].type.count)
        for half, total in zip(columns, sums[2 * row : 2 * row + 2], strict=True):
            builder.store(emit_fma(builder, factor, half, builder.load(total)), total)


def _emit_prefetch(builder: Builder, pointer: Value, once: bool) -> None:
    """On Zen, what is read once streams a little faster if it passes the L3 cache by.

    Other processors were not measured, and so keep the usual hint.
    """
    read, data = I32(0), I32(1)
    locality = I32(_NOT_KEPT if once and CPU_NAME.startswith("znver") else _KEPT_IN_L2)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)


product_bfloat16 = _define_product(_load_bfloat16, PANEL)
product_float16 = _define_product(_load_float16, PANEL)
product_float32 = _define_product(_load_float32, 2 * PANEL)
product_int8 = _define_product(_load_int8, PANEL // 2, (_load_float32, 2 * PANEL))
product_fp8 = _define_product(_load_fp8, PANEL // 2, (_load_float32, 2 * PANEL))
product_fp4 = _define_product(_load_fp4, PANEL // 4, (_load_bfloat16, PANEL))
