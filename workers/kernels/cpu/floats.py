"""The products of weights that are widened to float32, whatever they are stored in.

Each output is one chain of fused multiply-adds in depth order, or one for each group of inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tf_actor.workers.kernels.cpu.compiler import HALVES, primitive
from tf_actor.workers.kernels.cpu.simd import (
    F16,
    F32,
    I32,
    I64,
    LANES,
    Builder,
    Value,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from tf_actor.workers.kernels.cpu.tile import (
    PANEL,
    TILE_ROWS,
    Operands,
    TileProduct,
    define_product,
    emit_count_groups,
    emit_prefetch,
    row_starts,
)

_WIDENING = types.void(HALVES, types.int64, types.int64, HALVES)
FP8_FACTOR, FP4_FACTOR = 2.0**8, 2.0**14
"""Their codes are read by moving their bits into a float16, which is too small by this. The scales make up for it."""

# Reads `lanes` columns from each half of a panel's row, starting at `column`, as float32.
RowLoader = Callable[[Builder, Value, int, int], tuple[Value, Value]]


def load_bfloat16(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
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


def _load_uint8(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    low, high = (_load_bytes(builder, row, first, lanes) for first in (column, column + LANES))
    return builder.uitofp(low, ir.VectorType(F32, lanes)), builder.uitofp(high, ir.VectorType(F32, lanes))


def _load_uint4(builder: Builder, row: Value, column: int, lanes: int) -> tuple[Value, Value]:
    """Columns c and c + 16 share a byte."""
    words_type, floats_type = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)
    words = builder.zext(_load_bytes(builder, row, column, lanes), words_type)
    low, high = builder.and_(words, words_type([15] * lanes)), builder.lshr(words, words_type([4] * lanes))
    return builder.sitofp(low, floats_type), builder.sitofp(high, floats_type)


@dataclass(frozen=True)
class _Floats:
    """Weights that are widened to float32.

    If they have scales, each group is those, its zero points if it is `zeroed`, and its codes. Each group's sum is
    then a chain of its own, and they are scaled and added in order.
    """

    load_row: RowLoader
    row_halves: int
    load_scales: RowLoader | None = None
    scale_halves: int = 0
    zeroed: bool = False

    def define(self, name: str) -> TileProduct:
        def widen(builder: Builder, panel: Value, depth: Value, group: Value, target: Value) -> None:
            self._emit_widening(builder, panel, depth, group, target)

        product = define_product(name, self._emit_pass, TILE_ROWS)
        return product._replace(widen=primitive(_WIDENING)(widen)) if self.load_scales else product

    def _emit_widening(
        self, builder: Builder, panel: Value, depth: Value, group: Value, target: Value
    ) -> None:
        """Every code, less its zero point, is exact in bfloat16."""
        assert self.load_scales
        words, header_halves = ir.VectorType(I32, LANES), self._header_halves
        with cgutils.for_range(builder, emit_count_groups(builder, depth, group)) as outer:
            header = builder.gep(panel, [builder.mul(outer.index, self._group_halves(builder, group))])
            wide = builder.gep(target, [builder.mul(outer.index, _WIDENED._group_halves(builder, group))])
            for half, scales in enumerate(self.load_scales(builder, header, 0, LANES)):
                emit_store(builder, builder.gep(wide, [I64(half * PANEL)]), scales)
            zeros = self._load_zeros(builder, header, 0, LANES)
            with cgutils.for_range(builder, group) as inner:
                codes = builder.gep(header, [I64(header_halves)])
                low, high = self._load_weights(builder, codes, inner.index, range(LANES), zeros)
                low = builder.lshr(builder.bitcast(low, words), words([16] * LANES))
                row = builder.add(I64(_WIDENED.scale_halves), builder.mul(inner.index, I64(PANEL)))
                emit_store(builder, builder.gep(wide, [row]), builder.or_(low, builder.bitcast(high, words)))

    @property
    def _header_halves(self) -> int:
        return self.scale_halves + self.zeroed * PANEL // 2

    def _group_halves(self, builder: Builder, group: Value) -> Value:
        return builder.add(I64(self._header_halves), builder.mul(group, I64(self.row_halves)))

    def _load_zeros(self, builder: Builder, header: Value, column: int, lanes: int) -> tuple[Value, ...]:
        return (
            _load_uint8(builder, builder.gep(header, [I64(self.scale_halves)]), column, lanes)
            if self.zeroed
            else ()
        )

    def _load_weights(
        self, builder: Builder, codes: Value, index: Value, columns: range, zeros: tuple[Value, ...]
    ) -> tuple[Value, Value]:
        row = builder.gep(codes, [builder.mul(index, I64(self.row_halves))])
        low, high = self.load_row(builder, row, columns.start, len(columns))
        return (builder.fsub(low, zeros[0]), builder.fsub(high, zeros[1])) if zeros else (low, high)

    def _emit_pass(self, builder: Builder, given: Operands, count: int, columns: range) -> None:
        vector = ir.VectorType(F32, len(columns))
        targets = [
            builder.gep(start, [I64(columns.start + half)])
            for start in row_starts(builder, given.out, given.out_stride, count)
            for half in (0, LANES)
        ]
        pace = builder.udiv(
            builder.add(given.sharers, I64(self.row_halves * len(columns) // LANES - 1)), given.sharers
        )
        fetched = builder.mul(builder.mul(given.depth, pace), I64(columns.start // len(columns)))
        given = given._replace(ahead=builder.gep(given.ahead, [fetched]))
        if self.load_scales:
            for target in targets:
                emit_store(builder, target, vector(None))
            self._emit_groups(builder, given, columns, targets, pace)
            return
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in targets]
        _emit_resume(builder, given.resume, sums, targets)
        self._emit_chains(builder, given, columns, sums, pace)
        for total, target in zip(sums, targets, strict=True):
            emit_store(builder, target, builder.load(total))

    def _emit_groups(
        self, builder: Builder, given: Operands, columns: range, targets: list[Value], pace: Value
    ) -> None:
        assert self.load_scales
        place, group_halves = (columns.start, len(columns)), self._group_halves(builder, given.group)
        share = builder.udiv(
            builder.mul(group_halves, I64(len(columns))), builder.mul(given.sharers, I64(LANES))
        )
        with cgutils.for_range(builder, emit_count_groups(builder, given.depth, given.group)) as loop:
            first, offset = builder.mul(loop.index, given.group), builder.mul(loop.index, group_halves)
            header, left = builder.gep(given.panel, [offset]), builder.sub(given.depth, first)
            own = given._replace(
                a=builder.gep(given.a, [first]),
                panel=builder.gep(header, [I64(self._header_halves)]),
                depth=builder.select(builder.icmp_signed("<", left, given.group), left, given.group),
                ahead=builder.gep(given.ahead, [builder.mul(loop.index, share)]),
            )
            sums = [
                cgutils.alloca_once_value(builder, ir.VectorType(F32, len(columns))(None)) for _ in targets
            ]
            builder.assume(builder.icmp_signed(">", own.depth, I64(0)))
            self._emit_chains(builder, own, columns, sums, pace, self._load_zeros(builder, header, *place))
            # Otherwise LLVM would carry the totals in registers that it does not have.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
            for scale, total, target in zip(cycle(self.load_scales(builder, header, *place)), sums, targets):
                before = emit_load(builder, target, scale.type)
                emit_store(builder, target, emit_fma(builder, builder.load(total), scale, before))

    def _emit_chains(
        self,
        builder: Builder,
        given: Operands,
        columns: range,
        sums: list[Value],
        pace: Value,
        zeros: tuple[Value, ...] = (),
    ) -> None:
        sources = row_starts(builder, given.a, given.a_stride, len(sums) // 2)
        with cgutils.for_range(builder, given.depth) as loop:
            wanted = builder.gep(given.ahead, [builder.mul(loop.index, pace)])
            emit_prefetch(builder, wanted, once=len(sources) < TILE_ROWS and len(columns) == LANES)
            weights = self._load_weights(builder, given.panel, loop.index, columns, zeros)
            _emit_step(builder, [builder.gep(source, [loop.index]) for source in sources], weights, sums)


def _emit_resume(builder: Builder, resume: Value, sums: list[Value], targets: list[Value]) -> None:
    with builder.if_then(resume):
        for total, target in zip(sums, targets, strict=True):
            builder.store(emit_load(builder, target, total.allocated_type), total)


def _emit_step(
    builder: Builder, factors: list[Value], columns: tuple[Value, Value], sums: list[Value]
) -> None:
    for row, pointer in enumerate(factors):
        factor = emit_splat(builder, builder.load(pointer), columns[0].type.count)
        for half, total in zip(columns, sums[2 * row : 2 * row + 2], strict=True):
            builder.store(emit_fma(builder, factor, half, builder.load(total)), total)


_FLOAT_SCALES = _load_float32, 2 * PANEL
BFLOAT16 = _Floats(load_bfloat16, PANEL).define("bfloat16")
FLOAT16 = _Floats(_load_float16, PANEL).define("float16")
FLOAT32 = _Floats(_load_float32, 2 * PANEL).define("float32")
INT8 = _Floats(_load_int8, PANEL // 2, *_FLOAT_SCALES).define("int8")
UINT8 = _Floats(_load_uint8, PANEL // 2, *_FLOAT_SCALES, zeroed=True).define("uint8")
UINT4 = _Floats(_load_uint4, PANEL // 4, *_FLOAT_SCALES, zeroed=True).define("uint4")
FP8 = _Floats(_load_fp8, PANEL // 2, *_FLOAT_SCALES).define("fp8")
FP4 = _Floats(_load_fp4, PANEL // 4, load_bfloat16, PANEL).define("fp4")
UNSCALED_FP8 = _Floats(_load_fp8, PANEL // 2).define("unscaled_fp8")
_WIDENED = _Floats(load_bfloat16, PANEL, *_FLOAT_SCALES)
WIDENED = _WIDENED.define("widened")

product_float16, product_unscaled_fp8, product_widened = (
    FLOAT16.function,
    UNSCALED_FP8.function,
    WIDENED.function,
)
