"""Matmul on tensor cores, and the embedding lookup.

An output is one chain of sums in the order of its inputs, in one program. A round fills the GPU with narrow tiles.
"""

import triton
import triton.language as tl

from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.kernels.cuda.tiles import FEW_ROWS, MANY_ROWS, Tiling, Tilings, block_of, own_tile

WRITE, ADD, GELU, GATE = (tl.constexpr(ending) for ending in range(4))
"""What becomes of the sums. Gated weights alternate a gate row and its up row."""

WIDEST_TILE = 128

# `wgmma` needs 64 columns. With fewer, Triton would fall back to another instruction.
WARP_GROUP_TILINGS: Tilings = (
    Tiling(16, 64, 128, warps=4, stages=5),
    Tiling(64, 64, 128, warps=4, stages=3),
    Tiling(128, 128, 64, warps=8, stages=4),
    Tiling(128, 128, 64, warps=8, stages=4),
    Tiling(256, 128, 64, warps=8, stages=4),
)
# These fit in the 99 KiB of shared memory that the smaller GPUs have.
WARP_TILINGS: Tilings = (
    Tiling(16, 32, 128, warps=2, stages=4),
    Tiling(64, 64, 64, warps=4, stages=4),
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=8, stages=3),
)
EXPERT_TILINGS = {
    FEW_ROWS: Tiling(FEW_ROWS, 64, 128, warps=4, stages=4),
    MANY_ROWS: Tiling(MANY_ROWS, 128, 64, warps=8, stages=3),
}

_INT8, _FP8, _MXFP4 = (tl.constexpr(each.value) for each in (Encoding.INT8, Encoding.FP8, Encoding.MXFP4))
# A float32's sign, and where a small float's other bits lie once its exponent is lined up with the lowest of eight.
_FP8_BITS, _FP4_BITS = tl.constexpr(0x87F00000 - 2**32), tl.constexpr(0x81C00000 - 2**32)
_HEADROOM = tl.constexpr(2.0**40)
"""Quantised weights are made this much too small, so that one float32 holds both a scale and its codes' factor."""


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-tl.maximum(of, -80.0)))


@triton.jit
def _activated(sums: tl.tensor, ENDING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """A `LIMIT` of 0 is a plain SwiGLU."""
    if ENDING == GATE:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        if LIMIT > 0:
            gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            result = _times_sigmoid(gate, gate * ALPHA) * (up + 1.0)
        else:
            result = _times_sigmoid(gate, gate) * up
    elif ENDING == GELU:
        result = _times_sigmoid(sums, 1.5957691216057308 * (sums + 0.044715 * sums * sums * sums))
    else:
        result = sums
    return result


@triton.jit
def _inputs(
    starts: tl.tensor, at: tl.tensor, present: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """A step's values of each row that is `present`, from `at` on. Those past a row's `COUNT` are zero."""
    place = at + tl.arange(0, STEP)[None, :]
    if COUNT % STEP:
        present &= place < COUNT
    return tl.load(starts[:, None] + place, mask=present, other=0)


@triton.jit
def _unpacked(codes: tl.tensor, ENCODING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Signed bytes to float32, and the factor that they still lack. Widening carries a code's sign to the top."""
    wide = codes.to(tl.int32)
    if ENCODING == _INT8:
        values, factor = wide.to(tl.float32), 1.0
    elif ENCODING == _MXFP4:
        values = (tl.interleave(wide << 28 >> 6, wide << 18) & _FP4_BITS).to(tl.float32, bitcast=True)
        factor = 2.0**126
    else:
        tl.static_assert(ENCODING == _FP8, "unknown encoding")
        values, factor = (wide << 20 & _FP8_BITS).to(tl.float32, bitcast=True), 2.0**120
    return values, factor


@triton.jit
def _dequantised(
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    at: tl.tensor,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The weights over `_HEADROOM`. `scales` points to each column's first."""
    values, factor = _unpacked(codes, ENCODING)
    SPANNED: tl.constexpr = (values.shape[1] + GROUP - 1) // GROUP
    group = tl.minimum(at // GROUP + tl.arange(0, SPANNED), (INPUTS - 1) // GROUP)
    scale = tl.load(scales[:, None] + group[None, :] * scales_stride)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    grouped = tl.reshape(values, (values.shape[0], SPANNED, values.shape[1] // SPANNED))
    return tl.reshape(grouped * (scale * (factor * (1 / _HEADROOM)))[:, :, None], values.shape)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    x_part_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_part_stride: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    MATRIX_ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    ENDING: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (blocks * tiles, parts). `scales` is [groups, weight rows], with a tile's worth of padding."""
    USED: tl.constexpr = 2 * OUTPUTS if ENDING == GATE else OUTPUTS
    PER_VALUE: tl.constexpr = 2 if ENCODING == _MXFP4 else 1
    block, tile = own_tile((USED + COLUMNS - 1) // COLUMNS)
    first, end, expert = block_of(block, rows, blocks, ROWS)
    if first >= end:
        return
    part, row = tl.program_id(1).to(tl.int64), first + tl.arange(0, ROWS)
    source = row if sources is None else tl.load(sources + row, mask=row < end, other=0)
    matrix, column = (part * EXPERTS + expert) * MATRIX_ROWS, tile * COLUMNS + tl.arange(0, COLUMNS)
    factors = x + part * x_part_stride + source.to(tl.int64) * x_stride
    weights = weight + (matrix + column) * (INPUTS // PER_VALUE)
    is_used = tl.full((1, 1), 1, tl.int1) if USED % COLUMNS == 0 else (column < USED)[:, None]

    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range((INPUTS + DEPTH - 1) // DEPTH):
        b = _inputs(factors, step * DEPTH, (row < end)[:, None], INPUTS, DEPTH)
        a = _inputs(weights, step * (DEPTH // PER_VALUE), is_used, INPUTS // PER_VALUE, DEPTH // PER_VALUE)
        if scales is not None:
            own = scales + matrix + column
            a = _dequantised(a, own, scales_stride, step * DEPTH, ENCODING, GROUP, INPUTS).to(b.dtype)
        sums = tl.dot(a, tl.trans(b), sums)

    if scales is not None:
        sums *= _HEADROOM
    if bias is not None:
        sums += tl.load(bias + matrix + column, mask=column < USED, other=0.0)[:, None]
    result = _activated(tl.trans(sums), ENDING, ALPHA, LIMIT)
    output = tile * result.shape[1] + tl.arange(0, result.shape[1])
    targets = out + part * out_part_stride + row[:, None].to(tl.int64) * out_stride + output[None, :]
    inside = (row < end)[:, None] & (output < OUTPUTS)[None, :]
    if ENDING == ADD:
        result += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def sum_of_parts(
    first: tl.tensor, part_stride: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    total = tl.load(first, mask=inside, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * part_stride, mask=inside, other=0.0).to(tl.float32)
    return total


@triton.jit
def add_parts(
    parts: tl.tensor,
    part_stride: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, steps of columns)."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    targets, inside = out + row * out_stride + column, column < WIDTH
    total = sum_of_parts(parts + row * stride + column, part_stride, inside, PARTS)
    tl.store(
        targets, (total + tl.load(targets, mask=inside).to(tl.float32)).to(out.dtype.element_ty), mask=inside
    )


@triton.jit
def activate(
    gates: tl.tensor,
    gates_stride: tl.tensor,
    ups: tl.tensor,
    ups_stride: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The gate of two products that were made apart."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    gate = tl.minimum(tl.load(gates + row * gates_stride + column, mask=column < WIDTH).to(tl.float32), limit)
    up = tl.minimum(tl.load(ups + row * ups_stride + column, mask=column < WIDTH).to(tl.float32), limit)
    result = _times_sigmoid(gate, gate) * tl.maximum(up, -limit)
    tl.store(out + row * out_stride + column, result.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def look_up(
    table: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    token = tl.load(tokens + tl.load(slots + row).to(tl.int64) * tokens_stride + tl.load(positions + row))
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, mask=column < WIDTH)
    tl.store(out + row * out_stride + column, values, mask=column < WIDTH)
