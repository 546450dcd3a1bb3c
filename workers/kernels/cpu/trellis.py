"""Multiplying by an EXL3 matrix, whose format `formats.trellis` describes."""

from typing import Any

import numpy as np

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.workers.formats.trellis import TILE
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, Longs, helper
from tf_actor.workers.kernels.cpu.experts import block_of
from tf_actor.workers.kernels.cpu.floats import product_float16
from tf_actor.workers.kernels.cpu.simd import load_half
from tf_actor.workers.kernels.cpu.tile import PANEL, TILE_ROWS

_NORMALISER = TRELLIS_BLOCK**-0.5
_DECODED_INPUTS = 256  # a panel this deep stays in L1


@helper
def _hadamard(values: Any) -> None:
    span = 1
    while span < TRELLIS_BLOCK:
        for start in range(0, TRELLIS_BLOCK, 2 * span):
            for at in range(start, start + span):
                values[at], values[at + span] = values[at] + values[at + span], values[at] - values[at + span]
        span *= 2


@Kernel
def rotate_inputs(
    item: int,
    scratch: Floats,
    rows: int,
    block_rows: int,
    blocks: Ints,
    routed: int,
    sources: Ints,
    gathering: int,
    x: Floats,
    x_stride: int,
    inputs: int,
    scales: Halves,
    out: Floats,
    padded: int,
) -> None:
    """An item is a block of rows and a block of columns, here and below."""
    first, end, expert = block_of(item // (padded // TRELLIS_BLOCK), rows, block_rows, blocks, routed)
    column = item * TRELLIS_BLOCK % padded
    own_scales = scales + (expert * padded + column)
    for row in range(first, end):
        source = x + ((sources[row] if gathering else row) * x_stride + column)
        target = out + (row * padded + column)
        for at in range(TRELLIS_BLOCK):
            scratch[at] = source[at] * load_half(own_scales + at) if column + at < inputs else np.float32(0)
        _hadamard(scratch)
        for at in range(TRELLIS_BLOCK):
            target[at] = scratch[at] * np.float32(_NORMALISER)


@Kernel
def rotate_outputs(
    item: int,
    scratch: Floats,
    rows: int,
    block_rows: int,
    blocks: Ints,
    routed: int,
    sums: Floats,
    padded: int,
    scales: Halves,
    bias: Floats,
    biased: int,
    skipped: int,
    out: Floats,
    out_stride: int,
    outputs: int,
) -> None:
    first, end, expert = block_of(item // (padded // TRELLIS_BLOCK), rows, block_rows, blocks, routed)
    column = item * TRELLIS_BLOCK % padded
    for row in range(first, end):
        _hadamard(sums + (row * padded + column))
        for at in range(max(column, skipped), min(column + TRELLIS_BLOCK, skipped + outputs)):
            own = expert * padded + at
            value = sums[row * padded + at] * np.float32(_NORMALISER) * load_half(scales + own)
            out[row * out_stride + at - skipped] = value + bias[own] if biased else value


@helper
def _decode_tile(words: Any, bits: int, codebook: Any, panel: Any) -> None:
    """`ring` holds the latest bits, of which the lowest `unread` are yet to join a state."""
    ring, unread, word = np.int64(words[8 * bits - 1]), 0, 0
    for place in range(TILE * TILE):
        if unread < bits:
            ring, unread, word = ring << 32 | words[word] & 0xFFFFFFFF, unread + 32, word + 1
        unread -= bits
        row = (place >> 2 & 6) | (place << 2 & 8) | (place & 1)
        panel[row * PANEL + (place >> 5 | place << 1 & 8)] = codebook[ring >> unread & 0xFFFF]


@Kernel
def multiply(
    item: int,
    panel: Halves,
    rows: int,
    block_rows: int,
    blocks: Ints,
    routed: int,
    x: Floats,
    inputs: int,
    words: Ints,
    layout: Longs,
    codebook: Halves,
    out: Floats,
    outputs: int,
) -> None:
    """An item is a block of rows times a panel, which is decoded a part at a time."""
    first, end, expert = block_of(item // (outputs // PANEL), rows, block_rows, blocks, routed)
    column, bits = item % (outputs // PANEL) * PANEL, layout[2 * expert + 1]
    for start in range(0, inputs if first < end else 0, _DECODED_INPUTS):
        depth = min(_DECODED_INPUTS, inputs - start)
        for down in range(0, depth, TILE):
            for across in range(0, PANEL, TILE):
                tile = (start + down) // TILE * (outputs // TILE) + (column + across) // TILE
                tile_words = words + (layout[2 * expert] + tile * 8 * bits)
                _decode_tile(tile_words, bits, codebook, panel + (down * PANEL + across))
        for row in range(first, end, TILE_ROWS):
            source, sums = x + (row * inputs + start), out + (row * outputs + column)
            count = min(TILE_ROWS, end - row)
            product_float16(source, inputs, count, panel, depth, 0, sums, outputs, start > 0, panel, 1)
