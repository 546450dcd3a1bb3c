"""Matmul on tensor cores, and the embedding lookup.

The inputs are cut into a few segments, by their number alone. Each segment is summed in order from zero, and
the segments are added left to right. One program does them all in turn when there are enough tiles to fill
the GPU. Otherwise each segment has a program of its own, and `add_segments` follows. The bits are the same.
"""

import triton
import triton.language as tl

from tf_actor.workers.kernels.quantised import Encoding

TILE_COLUMNS = 128
TILE_DEPTH = 64
FEW_ROWS = 64
"""The smallest tile for which sm_90 uses wgmma. Decoding pads to it, and so shares prefill's instruction."""

_SEGMENTS, _SHORTEST_SEGMENT = 4, 1024

WRITE, ADD, GELU, GATE = (tl.constexpr(ending) for ending in range(4))
"""What becomes of the sums. Gated weights alternate a gate row and its up row."""

_INT8, _MXFP4 = tl.constexpr(Encoding.INT8.value), tl.constexpr(Encoding.MXFP4.value)

_ROW_TILES_TOGETHER = tl.constexpr(8)  # neighbouring programs share rows and weights in L2


def segment_depth(inputs: int) -> int:
    return max(_SHORTEST_SEGMENT, -(-inputs // (_SEGMENTS * TILE_DEPTH)) * TILE_DEPTH)


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-tl.maximum(of, -80.0)))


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
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """A `LIMIT` of 0 is a plain SwiGLU."""
    if bias is not None:
        weight_row = tile * sums.shape[1] + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + weight_row, mask=weight_row < OUTPUTS * (1 + (ENDING == GATE)), other=0.0)[
            None, :
        ]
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
    column = tile * result.shape[1] + tl.arange(0, result.shape[1])
    targets = out + row[:, None].to(tl.int64) * out_stride + column[None, :]
    inside = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    if ENDING == ADD:
        result += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _small_floats(
    codes: tl.tensor, MAGNITUDE_BITS: tl.constexpr, SHIFT: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    """Moved into a float16, a code is its value over `FACTOR`."""
    wide = codes.to(tl.uint16)
    bits = (wide >> MAGNITUDE_BITS << 15) | (wide & ((1 << MAGNITUDE_BITS) - 1)) << SHIFT
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * FACTOR


@triton.jit
def _dequantised(
    codes: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,
    at: tl.tensor,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """float32 [weight rows, DEPTH], from input `at` on."""
    PER_BYTE: tl.constexpr = 2 if ENCODING == _MXFP4 else 1
    BYTES: tl.constexpr = INPUTS // PER_BYTE
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    SPANNED: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    byte = tl.multiple_of(at // PER_BYTE, DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    stored = tl.load(codes + weight_row[:, None] * BYTES + byte, mask=byte < BYTES, other=0)
    group = at // GROUP + tl.arange(0, SPANNED)[None, :]
    scale = tl.load(scales + weight_row[:, None] * GROUPS + group, mask=group < GROUPS, other=0)
    if ENCODING == _INT8:
        values = stored.to(tl.float32)
    elif ENCODING == _MXFP4:
        values = _small_floats(tl.interleave(stored & 15, stored >> 4), 3, 9, 16384.0)
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = _small_floats(stored, 7, 7, 256.0)
    grouped = tl.reshape(values, (values.shape[0], SPANNED, DEPTH // SPANNED)) * scale[:, :, None]
    return tl.reshape(grouped, values.shape)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERT_ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (tiles, 1), or (tiles, segments) with `partials`, which are [segments, rows, padded columns].

    With `blocks`, those name each row tile's rows and expert.
    """
    WEIGHT_ROWS: tl.constexpr = 2 * OUTPUTS if ENDING == GATE else OUTPUTS
    TILES: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    band, within = (
        tl.program_id(0) // (_ROW_TILES_TOGETHER * TILES),
        tl.program_id(0) % (_ROW_TILES_TOGETHER * TILES),
    )
    band_height = tl.minimum(tl.num_programs(0) // TILES - band * _ROW_TILES_TOGETHER, _ROW_TILES_TOGETHER)
    tile, block = within // band_height, band * _ROW_TILES_TOGETHER + within % band_height
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    weight_row = tl.minimum(column, WEIGHT_ROWS - 1).to(tl.int64)
    if blocks is None:
        row = block * ROWS + tl.arange(0, ROWS)
    else:
        first, count = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1)
        if count == 0:
            return
        row, rows, expert_start = (
            first + tl.arange(0, ROWS),
            first + count,
            tl.load(blocks + 3 * block + 2) * EXPERT_ROWS,
        )
        weight_row += expert_start
        if bias is not None:
            bias += expert_start
    step = tl.arange(0, DEPTH)
    factors = x + row[:, None].to(tl.int64) * x_stride + step[None, :]
    weights = weight + weight_row[None, :] * INPUTS + step[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * SEGMENT, INPUTS, tl.num_programs(1) * SEGMENT):
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(start, tl.minimum(start + SEGMENT, INPUTS), DEPTH):
            present = at + step < INPUTS
            if INPUTS % DEPTH == 0:
                a = tl.load(factors + tl.multiple_of(at, DEPTH), mask=(row < rows)[:, None], other=0.0)
            else:
                a = tl.load(factors + at, mask=(row < rows)[:, None] & present[None, :], other=0.0)
            if scales is not None:
                b = tl.trans(
                    _dequantised(weight, scales, weight_row, at, ENCODING, GROUP, INPUTS, DEPTH).to(a.dtype)
                )
            elif INPUTS % DEPTH == 0:
                b = tl.load(weights + tl.multiple_of(at, DEPTH))
            else:
                b = tl.load(weights + at, mask=present[:, None], other=0.0)
            sums = tl.dot(a, b, sums)
        total += sums

    if partials is None:
        _finish(total, row, rows, tile, bias, out, out_stride, OUTPUTS, ENDING, ALPHA, LIMIT)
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
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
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
    _finish(total, row, rows, tile, bias, out, out_stride, OUTPUTS, ENDING, ALPHA, LIMIT)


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
