"""Multiplying by an EXL3 matrix, whose format `kernels.trellis` describes.

Its weights are float16, so the rotated inputs are too. Segments of the inputs are summed as in `matmul`:
by one program in turn, or each by its own, and then `rotate` adds them in the same order.
"""

import triton
import triton.language as tl

from tf_actor.protocol.deepseek import TRELLIS_BLOCK
from tf_actor.workers.kernels import trellis

SEGMENT = 512
TILE_DEPTH = 32

_BLOCK, _NORMALISER = tl.constexpr(TRELLIS_BLOCK), tl.constexpr(TRELLIS_BLOCK**-0.5)
_MULTIPLIER, _STEP, _LOWEST = map(tl.constexpr, (trellis.MULTIPLIER, trellis.STEP, trellis.LOWEST))
_HALF_MAX = tl.constexpr(65504.0)


@triton.jit
def _block(rows: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The program's first row, their end and their expert."""
    block = tl.program_id(0)
    if blocks is None:
        first, end, expert = block * ROWS, tl.minimum(rows, block * ROWS + ROWS), block * 0
    else:
        first, expert = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 2)
        end = first + tl.load(blocks + 3 * block + 1)
    return first, end, expert


@triton.jit
def _hadamard(values: tl.tensor) -> tl.tensor:
    """Each round takes neighbours, and puts their sums before their differences."""
    for _ in tl.static_range(7):
        a, b = tl.split(tl.reshape(values, (values.shape[0], _BLOCK // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), values.shape)
    return values * _NORMALISER


@triton.jit(do_not_specialize=["rows", "segments"])
def rotate(
    rows: tl.tensor,
    blocks: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    segments: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    SCALED_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (blocks of rows, blocks of columns). `x` is [segments, rows, width]."""
    first, end, expert = _block(rows, blocks, ROWS)
    column = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    scale = tl.load(scales + expert * width + column).to(tl.float32)
    for start in range(first, end, STEP):
        row = (start + tl.arange(0, STEP)[:, None]).to(tl.int64)
        values = tl.zeros((STEP, _BLOCK), tl.float32)
        for segment in range(segments):
            values += tl.load(x + (segment * rows + row) * x_stride + column, mask=row < end, other=0.0)
        if SCALED_FIRST:
            values = tl.minimum(tl.maximum(_hadamard(values * scale), -_HALF_MAX), _HALF_MAX)
        else:
            values = _hadamard(values) * scale
        tl.store(out + row * out_stride + column, values.to(out.dtype.element_ty), mask=row < end)


@triton.jit
def _weights(states: tl.tensor) -> tl.tensor:
    products = (states.to(tl.uint32) & 0xFFFF) * tl.full((), _MULTIPLIER, tl.uint32)
    halves = (products & 0xFF00FF) + (products >> 8 & 0xFF00FF)
    return (((halves & 0xFFFF) + (halves >> 16)).to(tl.float32) * _STEP + _LOWEST).to(tl.float16)


@triton.jit(do_not_specialize=["rows"])
def multiply_trellis(
    rows: tl.tensor,
    blocks: tl.tensor,
    x: tl.tensor,
    inputs: tl.tensor,
    words: tl.tensor,
    layout: tl.tensor,
    partials: tl.tensor,
    outputs: tl.tensor,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (blocks of rows, blocks of outputs, 1 or segments). Two inputs' states come from one read."""
    first, end, expert = _block(rows, blocks, ROWS)
    if first >= end:
        return
    bits = tl.load(layout + 2 * expert + 1).to(tl.int32)
    tile_words, row = 8 * bits, (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    output, even = (
        tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)[:, None],
        2 * tl.arange(0, DEPTH // 2)[None, :],
    )
    last_bit = (
        32 * (output % 8) + 4 * (even % 8) + 4 * (output % 16 // 8) + 2 * (even % 16 // 8) + 2
    ) * bits - 1
    tile = (even // 16 * (outputs // 16) + output // 16) * tile_words
    low, shift = tile + last_bit // 32, (31 - last_bit % 32).to(tl.uint64)
    high = tl.where(last_bit < 32, low + tile_words, low) - 1
    words += tl.load(layout + 2 * expert)

    total = tl.zeros((ROWS, _BLOCK), tl.float32)
    for start in range(tl.program_id(2) * SEGMENT, inputs, tl.num_programs(2) * SEGMENT):
        sums = tl.zeros((ROWS, _BLOCK), tl.float32)
        for at in range(start, tl.minimum(start + SEGMENT, inputs), DEPTH):
            column = tl.multiple_of(at, DEPTH) + tl.arange(0, DEPTH)[None, :]
            tiles = words + (at // 16 * (outputs // 16)) * tile_words.to(tl.int64)
            before = tl.load(tiles + high).to(tl.uint32, bitcast=True).to(tl.uint64)
            ring = ((before << 32 | tl.load(tiles + low).to(tl.uint32, bitcast=True)) >> shift).to(tl.uint32)
            weights = tl.interleave(_weights(ring >> bits.to(tl.uint32)), _weights(ring))
            sums = tl.dot(
                tl.load(x + row * inputs + column, mask=row < end, other=0.0), tl.trans(weights), sums
            )
        total += sums
    target = partials + (tl.program_id(2) * rows + row) * outputs + tl.program_id(1) * _BLOCK
    tl.store(target + tl.arange(0, _BLOCK)[None, :], total, mask=row < end)
