"""Multiplying by an EXL3 matrix, whose format `formats.trellis` describes."""

from typing import Any

import numpy as np

from tf_actor.protocol.families.formats import TRELLIS_BLOCK
from tf_actor.workers.formats.trellis import TILE
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, Longs, helper
from tf_actor.workers.kernels.cpu.simd import load_half
from tf_actor.workers.kernels.cpu.tile import PANEL, TILE_ROWS, product_float16

_NORMALISER = TRELLIS_BLOCK**-0.5
_DECODED_INPUTS = 256  # a panel this deep stays in L1


@helper
def _block(block: int, rows: int, block_rows: int, blocks: Any, routed: int) -> tuple[int, int, int]:
    """Return a block's first row, its end and its expert."""
    first, end, expert = block * block_rows, min(rows, (block + 1) * block_rows), 0
    if routed:
        first = blocks[3 * block]
        end = blocks[3 * block] + blocks[3 * block + 1]
        expert = blocks[3 * block + 2]
    return first, end, expert


@helper
def _hadamard(values: Any) -> None:
    span = 1
    while span < TRELLIS_BLOCK:
        for start in range(0, TRELLIS_BLOCK, 2 * span):
            for at in range(start, start + span):
                values[at], values[at + span] = values[at] + values[at + span], values[at] - values[at + span]
        span *= 2


@Kernel
def rotate(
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
    scales: Halves,
    width: int,
    scaled_first: int,
    out: Floats,
    out_stride: int,
) -> None:
    """An item is a block of rows and a block of columns."""
    across = width // TRELLIS_BLOCK
    first, end, expert = _block(item // across, rows, block_rows, blocks, routed)
    column = item % across * TRELLIS_BLOCK
    own_scales = scales + (expert * width + column)
    for row in range(first, end):
        source = x + ((sources[row] if gathering else row) * x_stride + column)
        target = out + (row * out_stride + column)
        for at in range(TRELLIS_BLOCK):
            scratch[at] = source[at] * load_half(own_scales + at) if scaled_first else source[at]
        _hadamard(scratch)
        for at in range(TRELLIS_BLOCK):
            value = scratch[at] * np.float32(_NORMALISER)
            target[at] = value if scaled_first else value * load_half(own_scales + at)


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
    out_stride: int,
    outputs: int,
) -> None:
    """An item is a block of rows times a panel, which is decoded a part at a time."""
    first, end, expert = _block(item // (outputs // PANEL), rows, block_rows, blocks, routed)
    column, bits = item % (outputs // PANEL) * PANEL, layout[2 * expert + 1]
    for start in range(0, inputs if first < end else 0, _DECODED_INPUTS):
        depth = min(_DECODED_INPUTS, inputs - start)
        for down in range(0, depth, TILE):
            for across in range(0, PANEL, TILE):
                tile = (start + down) // TILE * (outputs // TILE) + (column + across) // TILE
                tile_words = words + (layout[2 * expert] + tile * 8 * bits)
                _decode_tile(tile_words, bits, codebook, panel + (down * PANEL + across))
        for row in range(first, end, TILE_ROWS):
            source, sums = x + (row * inputs + start), out + (row * out_stride + column)
            count = min(TILE_ROWS, end - row)
            product_float16(source, inputs, count, panel, depth, sums, out_stride, start > 0, panel, 1)
