"""The inner loop of matmul and attention: a few rows times a panel of 32 columns.

Lanes run across output columns, so each output is one chain of fused multiply-adds in depth order.
How many rows and lanes share the registers changes the speed, never the bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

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


REGISTER_LANES, _REGISTERS = _registers()
TILE_ROWS = 3 * _REGISTERS // 8  # each has two sums, and those take three quarters of the registers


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


def _lanes_per_pass(rows: int) -> int:
    """The widest part of the panel whose sums stay in registers, beside its weights and one row's factor."""
    lanes = LANES
    while 2 * (rows + 1) * (lanes // REGISTER_LANES) >= _REGISTERS:
        lanes //= 2
    return lanes


class Operands(NamedTuple):
    """These are the arguments of a product, `out[rows, 32] = a[rows, depth] @ panel[depth, 32]`.

    It prefetches, from `ahead` on and at an even pace, as much as the panel holds over `sharers`. So calls which
    share a panel can share fetching the next.
    """

    a: Value
    a_stride: Value
    rows: Value
    panel: Value
    depth: Value
    group: Value
    """If the weights have scales, so many inputs share one."""
    out: Value
    out_stride: Value
    resume: Value
    """If they have none, this makes the chains go on from what `out` holds."""
    ahead: Value
    sharers: Value


PassEmitter = Callable[[Builder, Operands, int, range], None]
"""It takes a number of rows, and the columns of each half of the panel that it is to compute."""


class Product(NamedTuple):
    name: str
    emit_pass: PassEmitter
    function: Callable[..., Any]
    """Compiled code calls this with `Operands`."""
    tile_rows: int
    """It takes this many rows at most."""
    one_pass_rows: int
    """For more than these, it reads the panel several times."""
    widen: Callable[..., Any] | None = None
    """`widen(panel, depth, group, target)` copies a panel into the form of `WIDENED`, which gives the same bits."""


_WHOLE = types.int64
_SIGNATURE = types.void(
    FLOATS, _WHOLE, _WHOLE, HALVES, _WHOLE, _WHOLE, FLOATS, _WHOLE, types.boolean, HALVES, _WHOLE
)
_WIDENING = types.void(HALVES, _WHOLE, _WHOLE, HALVES)


def define_product(name: str, emit_pass: PassEmitter, tile_rows: int) -> Product:
    """Each number of rows has a function of its own. In one large one, LLVM would keep addresses on the stack."""

    @primitive(_SIGNATURE)
    def product(builder: Builder, *values: Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        for count in range(1, tile_rows + 1):
            function = ir.Function(
                builder.module, signature, builder.module.get_unique_name(f"{name}_{count}")
            )
            function.linkage = "internal"
            function.attributes.add("noinline")
            inner, lanes = ir.IRBuilder(function.append_basic_block()), _lanes_per_pass(count)
            for column in range(0, LANES, lanes):
                emit_pass(inner, Operands(*function.args), count, range(column, column + lanes))
            inner.ret_void()
            with builder.if_then(builder.icmp_signed("==", Operands(*values).rows, I64(count))):
                builder.call(function, values)

    return Product(
        name,
        emit_pass,
        product,
        tile_rows,
        max(rows for rows in range(1, tile_rows + 1) if _lanes_per_pass(rows) == LANES),
    )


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

    def define(self, name: str) -> Product:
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
        with cgutils.for_range(builder, _emit_count_groups(builder, depth, group)) as outer:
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
        with cgutils.for_range(builder, _emit_count_groups(builder, given.depth, given.group)) as loop:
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


def _emit_count_groups(builder: Builder, depth: Value, group: Value) -> Value:
    return builder.udiv(builder.add(depth, builder.sub(group, I64(1))), group)


def row_starts(builder: Builder, first: Value, stride: Value, count: int) -> list[Value]:
    return [builder.gep(first, [builder.mul(stride, I64(row))]) for row in range(count)]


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


def emit_prefetch(builder: Builder, pointer: Value, once: bool) -> None:
    """On Zen, what is read once streams a little faster if it passes the L3 cache by.

    Other processors were not measured, and so keep the usual hint.
    """
    read, data = I32(0), I32(1)
    locality = I32(_NOT_KEPT if once and CPU_NAME.startswith("znver") else _KEPT_IN_L2)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)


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
