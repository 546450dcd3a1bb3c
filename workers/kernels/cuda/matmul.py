"""Matmul on tensor cores, and the embedding lookup.

An output is one chain of sums in the order of its inputs, in one program. A round fills the GPU with narrow tiles.
"""

import triton
import triton.language as tl

from tf_actor.workers.kernels.cuda.codes import HEADROOM, unpacked
from tf_actor.workers.kernels.cuda.tiles import (
    FEW_ROWS,
    MANY_ROWS,
    SOME_ROWS,
    Tiling,
    Tilings,
    block_of,
    dot_of_unpacked,
    own_tile,
)

WRITE, ADD, GELU, GATE = (tl.constexpr(ending) for ending in range(4))
"""What becomes of the sums. Gated weights alternate a gate row and its up row."""

WIDEST_TILE = 128
_REORDERED_ROWS = tl.constexpr(8)

# `wgmma` needs 64 columns. With fewer, Triton would fall back to another instruction.
WARP_GROUP_TILINGS: Tilings = (
    Tiling(16, 64, 128, warps=4, stages=5),
    Tiling(64, 64, 64, warps=4, stages=6),
    Tiling(128, 128, 64, warps=8, stages=4),
    Tiling(256, 128, 64, warps=8, stages=4),
)
# With quantised weights, whose products are waited for, an H100 is a tenth slower in the largest tile.
WARP_GROUP_QUANTISED_TILINGS = WARP_GROUP_TILINGS[:-1]
# These fit in the 99 KiB of shared memory that the smaller GPUs have.
WARP_TILINGS: Tilings = (
    Tiling(16, 32, 128, warps=2, stages=4),
    Tiling(64, 64, 64, warps=4, stages=4),
    Tiling(128, 128, 64, warps=8, stages=3),
)
EXPERT_TILINGS = {
    FEW_ROWS: Tiling(FEW_ROWS, 64, 128, warps=4, stages=4),
    SOME_ROWS: Tiling(SOME_ROWS, 64, 128, warps=4, stages=3),
    MANY_ROWS: Tiling(MANY_ROWS, 128, 64, warps=8, stages=3),
}
WARP_GROUP_EXPERT_TILINGS = EXPERT_TILINGS | {SOME_ROWS: Tiling(SOME_ROWS, 128, 128, warps=4, stages=4)}


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-tl.maximum(of, -80.0)))


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(y)) / 2 is the sigmoid of 2y."""
    return _times_sigmoid(x, 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    BY_GELU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """A `LIMIT` of 0 means no clamp."""
    if BY_GELU:
        result = _gelu(gate) * up
    elif LIMIT > 0:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        result = _times_sigmoid(gate, gate * ALPHA) * (up + OFFSET)
    else:
        result = _times_sigmoid(gate, gate) * up
    return result


@triton.jit
def _activated(
    sums: tl.tensor,
    ENDING: tl.constexpr,
    BY_GELU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    if ENDING == GATE:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        result = _gate(gate, up, BY_GELU, ALPHA, LIMIT, OFFSET)
    elif ENDING == GELU:
        result = _gelu(sums)
    else:
        result = sums
    return result


@triton.jit
def _plus(sums: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Were this a plain sum, Triton would add `term` first, not last, in tiles whose inputs take just one step."""
    return tl.fma(sums, tl.full(sums.shape, 1, tl.float32), tl.broadcast_to(term, sums.shape))


@triton.jit
def _inputs(
    starts: tl.tensor, at: tl.tensor, present: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """A step's values of each row that is `present`, from `at` on. Those past a row's `COUNT` are zero."""
    place = at + tl.arange(0, STEP)[None, :]
    if COUNT % STEP:
        present &= place < COUNT
    return tl.load(starts[:, None] + place, mask=present, other=0)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    x_part_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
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
    BY_GELU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """The grid is (blocks * tiles, parts). `scales` and `zeros` are [words, weight rows], with a tile of padding."""
    USED: tl.constexpr = 2 * OUTPUTS if ENDING == GATE else OUTPUTS
    block, tile = own_tile((USED + COLUMNS - 1) // COLUMNS)
    part, column = tl.program_id(1).to(tl.int64), tile * COLUMNS + tl.arange(0, COLUMNS)
    first, end, expert = block_of(block, rows, blocks, ROWS)
    if first >= end:
        return
    row = first + tl.arange(0, ROWS)
    source = row if sources is None else tl.load(sources + row, mask=row < end, other=0)
    matrix = (part * EXPERTS + expert) * MATRIX_ROWS
    row_starts = x + part * x_part_stride + source.to(tl.int64) * x_stride
    weights = weight + matrix * WEIGHT_STRIDE
    is_used = tl.full((1, 1), 1, tl.int1) if USED % COLUMNS == 0 else (column < USED)[:, None]

    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range((INPUTS + DEPTH - 1) // DEPTH):
        b = _inputs(row_starts, step * DEPTH, (row < end)[:, None], INPUTS, DEPTH)
        if scales is None:
            a = _inputs(weights + column.to(tl.int64) * INPUTS, step * DEPTH, is_used, INPUTS, DEPTH)
            sums = tl.dot(a, tl.trans(b), sums)
        else:
            place = scales_stride, matrix, tile * COLUMNS, step * DEPTH
            a = unpacked(weights, scales, zeros, *place, USED, INPUTS, ENCODING, GROUP, COLUMNS, DEPTH, RUN)
            sums = dot_of_unpacked(a, b, sums)

    if scales is not None:
        sums *= HEADROOM
    if factors is not None:
        sums *= tl.load(factors + matrix + column, mask=column < USED, other=0.0)[:, None]
    if bias is not None:
        sums = _plus(sums, tl.load(bias + matrix + column, mask=column < USED, other=0.0)[:, None])
    result = _activated(tl.trans(sums), ENDING, BY_GELU, ALPHA, LIMIT, OFFSET)
    output = tile * result.shape[1] + tl.arange(0, result.shape[1])
    targets = out + part * out_part_stride + row[:, None].to(tl.int64) * out_stride + output[None, :]
    inside = (row < end)[:, None] & (output < OUTPUTS)[None, :]
    if ENDING == ADD:
        result = _plus(result, tl.load(targets, mask=inside, other=0.0).to(tl.float32))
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
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    BY_GELU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """The gate of two products that were made apart. The grid is (rows, steps of columns)."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    gate = tl.load(gates + row * gates_stride + column, mask=column < WIDTH).to(tl.float32)
    up = tl.load(ups + row * ups_stride + column, mask=column < WIDTH).to(tl.float32)
    result = _gate(gate, up, BY_GELU, ALPHA, LIMIT, OFFSET)
    tl.store(out + row * out_stride + column, result.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def reorder(
    x: tl.tensor,
    x_part_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    sources: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copy each row's inputs in the order that its matrix wants. The grid is (blocks, steps of columns, parts)."""
    first, end, expert = block_of(tl.program_id(0), rows, blocks, ROWS)
    column, part = tl.program_id(1) * STEP + tl.arange(0, STEP), tl.program_id(2).to(tl.int64)
    order = tl.load(orders + (part * EXPERTS + expert) * INPUTS + column, mask=column < INPUTS, other=0)
    for start in range(first, end, _REORDERED_ROWS):
        row = start + tl.arange(0, _REORDERED_ROWS)[:, None]
        source = row if sources is None else tl.load(sources + row, mask=row < end, other=0)
        values = tl.load(x + part * x_part_stride + source.to(tl.int64) * x_stride + order, mask=row < end)
        tl.store(out + (part * rows + row) * INPUTS + column, values, mask=(row < end) & (column < INPUTS))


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
