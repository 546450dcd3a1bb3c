"""Multiplying by an EXL3 matrix, whose format `formats.trellis` describes.

Its weights are float16, so the rotated inputs are too. Unpacking takes more instructions than a few processors can
issue, so a narrow matrix needs more programs than it has tiles. Its inputs are therefore cut into segments, each summed
from zero, which are added left to right: by one program in turn, or by `add_segments` once each has had its own.
"""

import triton
import triton.language as tl

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.workers.formats import trellis
from tf_actor.workers.kernels.cuda.tiles import (
    FEW_ROWS,
    MANY_ROWS,
    SOME_ROWS,
    Tiling,
    block_of,
    dot_of_unpacked,
    own_tile,
)

SEGMENT = 512
NARROW_BITS = 4
"""With up to this many bits a weight, a run of states lies in two words. Otherwise it may reach a third."""
ROTATED_ROWS = 8
TILINGS = {
    FEW_ROWS: Tiling(FEW_ROWS, TRELLIS_BLOCK, 64, warps=4, stages=3),
    SOME_ROWS: Tiling(SOME_ROWS, TRELLIS_BLOCK, 64, warps=8, stages=4),
    MANY_ROWS: Tiling(MANY_ROWS, TRELLIS_BLOCK, 64, warps=8, stages=3),
}
_TALLEST, _TALLEST_FROM = Tiling(128, TRELLIS_BLOCK, 64, warps=8, stages=3), 512
BYTE_SUM_START = 0x6400
BYTE_SUM = f"dp4a.u32.u32 $0, $1, 0x01010101, {BYTE_SUM_START};"
"""Adds a word's four bytes to the bits of 1024 in float16, whose last place is one."""

_BLOCK, _NORMALISER = tl.constexpr(TRELLIS_BLOCK), tl.constexpr(TRELLIS_BLOCK**-0.5)
_TILE, _ROTATED, _BYTE_SUM = map(tl.constexpr, (trellis.TILE, ROTATED_ROWS, BYTE_SUM))
_STEP, _KEPT_BITS, _FLIPPED_BITS = map(tl.constexpr, (trellis.STEP, trellis.KEPT_BITS, trellis.FLIPPED_BITS))
CODEBOOKS = [*trellis.HASHES]
"""A kernel takes a codebook's place in this."""
_HASHES, _MUL1 = tl.constexpr((*trellis.HASHES.values(),)), tl.constexpr(CODEBOOKS.index("mul1"))
_OFFSET = tl.constexpr(trellis.LOWEST - 1024 * trellis.STEP)
_RUNS = tl.constexpr(trellis.TILE**2 // 8)
_HALF_MAX = tl.constexpr(65504.0)


def tiling_for(rows: int, has_warp_groups: bool) -> Tiling:
    """For a product without experts."""
    if rows > _TALLEST_FROM and has_warp_groups:
        return _TALLEST
    return TILINGS[FEW_ROWS if rows <= FEW_ROWS else MANY_ROWS]


@triton.jit
def _hadamard(values: tl.tensor) -> tl.tensor:
    """Each round takes neighbours, and puts their sums before their differences."""
    for _ in tl.static_range(7):
        a, b = tl.split(tl.reshape(values, (values.shape[0], _BLOCK // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), values.shape)
    return values * _NORMALISER


@triton.jit
def _in_run_order(inputs: tl.tensor) -> tl.tensor:
    """Bring together the four inputs of each run of states.

    A run is then just what one thread gives the tensor cores, so no weight need move between threads.
    Warp groups take them in the stored order.
    """
    return tl.reshape(
        tl.permute(tl.reshape(inputs, (inputs.numel // _TILE, 2, 4, 2)), (0, 2, 1, 3)), inputs.shape
    )


@triton.jit(do_not_specialize=["rows"])
def rotate_inputs(
    x: tl.tensor,
    x_part_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    rotated: tl.tensor,
    USED: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (blocks of rows, blocks of inputs, parts). `rotated` is [parts, rows, inputs], padded from `USED`."""
    first, end, expert = block_of(tl.program_id(0), rows, blocks, ROWS)
    column, part = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)[None, :], tl.program_id(2).to(tl.int64)
    scale = tl.load(scales + (part * EXPERTS + expert) * INPUTS + column).to(tl.float32)
    for start in range(first, end, _ROTATED):
        row = start + tl.arange(0, _ROTATED)[:, None]
        source = row if sources is None else tl.load(sources + row, mask=row < end, other=0)
        places = x + part * x_part_stride + source.to(tl.int64) * x_stride + column
        present = row < end if USED == INPUTS else (row < end) & (column < USED)
        values = _hadamard(tl.load(places, mask=present, other=0.0).to(tl.float32) * scale)
        values = tl.minimum(tl.maximum(values, -_HALF_MAX), _HALF_MAX).to(tl.float16)
        values = _in_run_order(values) if RUN == 4 else values
        tl.store(rotated + (part * rows + row) * INPUTS + column, values, mask=row < end)


@triton.jit
def _shifted(high: tl.tensor, low: tl.tensor, by: tl.tensor) -> tl.tensor:
    """The low word of a pair of words that is shifted right."""
    return ((high.to(tl.uint64) << 32 | low) >> by.to(tl.uint64)).to(tl.uint32)


@triton.jit
def _weight(state: tl.tensor, CODEBOOK: tl.constexpr) -> tl.tensor:
    """For `mul1` this lacks the last step, which `_weights` takes for two at once."""
    hashed = (state & 0xFFFF) * tl.full((), _HASHES[CODEBOOK][0], tl.uint32) + _HASHES[CODEBOOK][1]
    if CODEBOOK == _MUL1:
        total = tl.inline_asm_elementwise(_BYTE_SUM, "=r,r", [hashed], tl.uint32, is_pure=True, pack=1)
        weight = total.to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        pair = hashed & tl.full((), _KEPT_BITS, tl.uint32) ^ _FLIPPED_BITS
        weight = pair.to(tl.uint16).to(tl.float16, bitcast=True)
        weight += (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return weight


@triton.jit
def _four_weights(high: tl.tensor, low: tl.tensor, bits: tl.tensor, CODEBOOK: tl.constexpr) -> tl.tensor:
    """Decode the four whose last state ends with `low`. Their axes are the input's parity and its half of the tile."""
    evens = _weight(_shifted(high, low, 3 * bits), CODEBOOK), _weight(_shifted(high, low, bits), CODEBOOK)
    odds = _weight(_shifted(high, low, 2 * bits), CODEBOOK), _weight(low, CODEBOOK)
    return tl.join(tl.join(*evens), tl.join(*odds))


@triton.jit
def _weights(
    high: tl.tensor,
    middle: tl.tensor,
    low: tl.tensor,
    shift: tl.tensor,
    bits: tl.tensor,
    RUN: tl.constexpr,
    CODEBOOK: tl.constexpr,
) -> tl.tensor:
    """[outputs, inputs], from the three words that hold each run of eight states."""
    ACROSS: tl.constexpr = _BLOCK // _TILE
    DOWN: tl.constexpr = low.shape[0] // (ACROSS * _RUNS)
    high, middle, low = high >> shift, _shifted(high, middle, shift), _shifted(middle, low, shift)
    earlier = _four_weights(_shifted(high, middle, 4 * bits), _shifted(middle, low, 4 * bits), bits, CODEBOOK)
    sums = tl.reshape(
        tl.join(earlier, _four_weights(middle, low, bits, CODEBOOK)), (DOWN, ACROSS, 8, 4, 2, 2, 2)
    )
    sums = tl.permute(sums, (1, 6, 2, 0, 3, 4, 5)) if RUN == 4 else tl.permute(sums, (1, 6, 2, 0, 4, 3, 5))
    sums = tl.reshape(sums, (ACROSS * _TILE, DOWN * _TILE))
    if CODEBOOK == _MUL1:
        sums = tl.fma(sums, tl.full(sums.shape, _STEP, tl.float16), tl.full(sums.shape, _OFFSET, tl.float16))
    return sums


@triton.jit
def _finish(
    sums: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    tile: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    SKIPPED: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """The matrix's scales and biases start at `first`. `out` takes `KEPT` outputs, after those that are `SKIPPED`."""
    column = tile * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = _hadamard(sums) * tl.load(scales + first + column).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + first + column)
    inside = row < end
    if SKIPPED > 0 or KEPT // _BLOCK * _BLOCK < KEPT:
        inside &= (column >= SKIPPED) & (column < SKIPPED + KEPT)
    tl.store(
        out + row.to(tl.int64) * stride + (column - SKIPPED), values.to(out.dtype.element_ty), mask=inside
    )


@triton.jit(do_not_specialize=["rows"])
def multiply_trellis(
    rotated: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    words: tl.tensor,
    layout: tl.tensor,
    partials: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_part_stride: tl.tensor,
    out_stride: tl.tensor,
    SKIPPED: tl.constexpr,
    KEPT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RUN: tl.constexpr,
    SEGMENT: tl.constexpr,
    IS_WIDE: tl.constexpr,
    CODEBOOK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (blocks * tiles, parts, 1), or (..., segments) with `partials` [segments, parts, rows, outputs]."""
    block, tile = own_tile(OUTPUTS // COLUMNS)
    first, end, expert = block_of(block, rows, blocks, ROWS)
    if first >= end:
        return
    part, row = tl.program_id(1).to(tl.int64), first + tl.arange(0, ROWS)[:, None]
    matrix = part * EXPERTS + expert
    words, bits = words + tl.load(layout + 2 * matrix), tl.load(layout + 2 * matrix + 1).to(tl.int32)
    ACROSS: tl.constexpr = COLUMNS // _TILE
    run, ring = tl.arange(0, DEPTH // _TILE * ACROSS * _RUNS), 8 * bits
    starts = (run // (ACROSS * _RUNS) * (OUTPUTS // _TILE) + tile * ACROSS + run // _RUNS % ACROSS) * ring
    last_bit = (run % _RUNS + 1) * ring - 1
    high, middle = starts + (last_bit // 32 + ring - 2) % ring, starts + (last_bit // 32 + ring - 1) % ring
    low, shift = starts + last_bit // 32, (31 - last_bit % 32).to(tl.uint32)
    factors = rotated + (part * rows + row) * INPUTS + tl.arange(0, DEPTH)[None, :]

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(tl.program_id(2) * SEGMENT, INPUTS, tl.num_programs(2) * SEGMENT):
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(start // DEPTH, tl.minimum(start + SEGMENT, INPUTS) // DEPTH):
            line = words + step * (DEPTH // _TILE * (OUTPUTS // _TILE)) * ring
            highs = tl.load(line + high) if IS_WIDE else tl.zeros(run.shape, tl.uint32)
            weights = _weights(highs, tl.load(line + middle), tl.load(line + low), shift, bits, RUN, CODEBOOK)
            sums = dot_of_unpacked(weights, tl.load(factors + step * DEPTH, mask=row < end, other=0.0), sums)
        total = sums if SEGMENT >= INPUTS else total + sums
    if partials is None:
        own_out = out + part * out_part_stride
        _finish(
            tl.trans(total),
            row,
            end,
            tile,
            scales,
            bias,
            matrix * OUTPUTS,
            own_out,
            out_stride,
            SKIPPED,
            KEPT,
        )
    else:
        own = partials + ((tl.program_id(2) * tl.num_programs(1) + part) * rows + row) * OUTPUTS
        tl.store(own + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.trans(total), mask=row < end)


@triton.jit(do_not_specialize=["rows"])
def add_segments(
    partials: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_part_stride: tl.tensor,
    out_stride: tl.tensor,
    SKIPPED: tl.constexpr,
    KEPT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """The grid is (tiles, parts, runs of rows)."""
    tile, part = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, column = tl.program_id(2) * _ROTATED + tl.arange(0, _ROTATED)[:, None], tl.arange(0, _BLOCK)[None, :]
    total = tl.zeros((_ROTATED, _BLOCK), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        own = partials + ((segment * tl.num_programs(1) + part) * rows + row) * OUTPUTS + tile * _BLOCK
        total += tl.load(own + column, mask=row < rows, other=0.0)
    _finish(
        total,
        row,
        rows,
        tile,
        scales,
        bias,
        part * OUTPUTS,
        out + part * out_part_stride,
        out_stride,
        SKIPPED,
        KEPT,
    )
