"""The inner loop of matmul and attention: a few rows times a panel of 32 columns.

Lanes run across output columns. How many rows and lanes share the registers changes the speed, never the bits.
`floats` and `integers` have the products themselves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.kernels.cpu.compiler import CPU_FEATURES, CPU_NAME, FLOATS, HALVES, ON_ARM, primitive
from tf_actor.workers.kernels.cpu.simd import (
    I32,
    I64,
    LANES,
    Builder,
    Value,
    emit_call,
)

PANEL = 2 * LANES
_NOT_KEPT, _KEPT_IN_L2 = 0, 2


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


class TileProduct(NamedTuple):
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


def define_product(name: str, emit_pass: PassEmitter, tile_rows: int) -> TileProduct:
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

    return TileProduct(
        name,
        emit_pass,
        product,
        tile_rows,
        max(rows for rows in range(1, tile_rows + 1) if _lanes_per_pass(rows) == LANES),
    )


def emit_count_groups(builder: Builder, depth: Value, group: Value) -> Value:
    return builder.udiv(builder.add(depth, builder.sub(group, I64(1))), group)


def row_starts(builder: Builder, first: Value, stride: Value, count: int) -> list[Value]:
    return [builder.gep(first, [builder.mul(stride, I64(row))]) for row in range(count)]


def emit_prefetch(builder: Builder, pointer: Value, once: bool) -> None:
    """On Zen, what is read once streams a little faster if it passes the L3 cache by.

    Other processors were not measured, and so keep the usual hint.
    """
    read, data = I32(0), I32(1)
    locality = I32(_NOT_KEPT if once and CPU_NAME.startswith("znver") else _KEPT_IN_L2)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)
