"""Matmul on tensor cores, and the embedding lookup.

The inputs are cut into a few segments, by their number alone. Each segment is summed in order from zero, and
the segments are added left to right. One program does them all in turn when there are enough tiles to fill
the GPU. Otherwise each segment has a program of its own, and `add_segments` follows. The bits are the same.
"""

import triton
import triton.language as tl

TILE_COLUMNS = 128
TILE_DEPTH = 64
FEW_ROWS = 64
"""The smallest tile for which sm_90 uses wgmma. Decoding pads to it, and so shares prefill's instruction."""

_SEGMENTS, _SHORTEST_SEGMENT = 4, 1024

WRITE, ADD, GATE = (tl.constexpr(ending) for ending in range(3))
"""What becomes of the sums. Gated weights alternate a gate row and its up row."""

_ROW_TILES_TOGETHER = tl.constexpr(8)  # neighbouring programs share rows and weights in L2


def segment_depth(inputs: int) -> int:
    return max(_SHORTEST_SEGMENT, -(-inputs // (_SEGMENTS * TILE_DEPTH)) * TILE_DEPTH)


@triton.jit
def _finish(
    sums: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
) -> None:
    if ENDING == GATE:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        result = gate / (1.0 + tl.exp(-tl.maximum(gate, -80.0))) * up
    else:
        result = sums
    column = tile * result.shape[1] + tl.arange(0, result.shape[1])
    if bias is not None:
        result += tl.load(bias + column, mask=column < OUTPUTS, other=0.0)[None, :]
    targets = out + row[:, None].to(tl.int64) * out_stride + column[None, :]
    inside = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    if ENDING == ADD:
        result += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, result.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (tiles, 1), or (tiles, segments) with `partials`, which are [segments, rows, padded columns]."""
    WEIGHT_ROWS: tl.constexpr = 2 * OUTPUTS if ENDING == GATE else OUTPUTS
    TILES: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    band, within = (
        tl.program_id(0) // (_ROW_TILES_TOGETHER * TILES),
        tl.program_id(0) % (_ROW_TILES_TOGETHER * TILES),
    )
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band * _ROW_TILES_TOGETHER, _ROW_TILES_TOGETHER)
    tile = within // band_height
    row = (band * _ROW_TILES_TOGETHER + within % band_height) * ROWS + tl.arange(0, ROWS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    step = tl.arange(0, DEPTH)
    factors = x + row[:, None].to(tl.int64) * x_stride + step[None, :]
    weight_row = tl.minimum(column, WEIGHT_ROWS - 1)[None, :].to(tl.int64)
    weights = weight + weight_row * INPUTS + step[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * SEGMENT, INPUTS, tl.num_programs(1) * SEGMENT):
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(start, tl.minimum(start + SEGMENT, INPUTS), DEPTH):
            if INPUTS % DEPTH == 0:
                a = tl.load(factors + tl.multiple_of(at, DEPTH), mask=(row < rows)[:, None], other=0.0)
                b = tl.load(weights + tl.multiple_of(at, DEPTH))
            else:
                present = at + step < INPUTS
                a = tl.load(factors + at, mask=(row < rows)[:, None] & present[None, :], other=0.0)
                b = tl.load(weights + at, mask=present[:, None], other=0)
            if scales is not None:
                tl.static_assert(GROUP % DEPTH == 0)
                scale = tl.load(scales + weight_row * ((INPUTS + GROUP - 1) // GROUP) + at // GROUP)
                b = (b.to(tl.float32) * scale).to(a.dtype)
            sums = tl.dot(a, b, sums)
        total += sums

    if partials is None:
        _finish(total, row, rows, tile, bias, out, out_stride, OUTPUTS, ENDING)
    else:
        places = (tl.program_id(1) * rows + row[:, None]) * (TILES * COLUMNS) + column[None, :]
        tl.store(partials + places, total, mask=(row < rows)[:, None])


@triton.jit(do_not_specialize=["rows"])
def add_segments(
    partials: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    SEGMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (tiles, rows)."""
    tile, row = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((1, COLUMNS), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(
            partials + (segment * rows + row[:, None]) * (tl.num_programs(0) * COLUMNS) + column[None, :]
        )
    _finish(total, row, rows, tile, bias, out, out_stride, OUTPUTS, ENDING)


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
