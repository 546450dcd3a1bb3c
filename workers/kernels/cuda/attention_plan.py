"""How attention's work is shared among programs. No choice made here changes a bit."""

from typing import NamedTuple

from triton import cdiv

from tf_actor.workers.kernels.cuda.attention import SEGMENT_TOKENS
from tf_actor.workers.kernels.interface import Batch, Heads, Sight

BLOCK_ROWS = 64

_MOST_BLOCKS_COUNTED = 4
"""So one long context among short ones still gets a quarter of the programs that are wanted."""


class AttentionPlan(NamedTuple):
    block_rows: int
    """The most that a block can have."""
    tiles: int
    """Each block has this many for each key head."""
    band_blocks: int
    """Blocks go in bands of this many, whose partials fit in `room`."""
    shares: int = 1
    segments: int = 0
    """If programs share a tile's segments, the most that it can have."""
    room: int = 0
    """The partials of a query head. It is the same for every batch, so that the allocator reuses one block."""


def attention_tiling(width: int, has_warp_groups: bool) -> dict[str, int]:
    """Wide heads take smaller tiles, to fit in registers and shared memory.

    Warp groups read keys straight from shared memory, which leaves registers for a longer step.
    """
    if width <= 64 or (width <= 128 and has_warp_groups):
        return {"TILE": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}
    if width <= 128:
        return {"TILE": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
    return {"TILE": 16, "STEP": 32, "num_warps": 8, "num_stages": 1}


def plan_attention(
    heads: Heads, sight: Sight, batch: Batch, context: int, tile: int, wanted_programs: int
) -> AttentionPlan:
    """A round is always shared out, since its recording cannot know how uneven its contexts will be."""
    blocks, reach = len(batch.blocks), batch.reach or context
    block_rows = 1 if batch.reach is None else min(BLOCK_ROWS, batch.rows - blocks + 1)
    tiles = cdiv(block_rows * heads.queries // heads.keys, tile)
    programs = tiles * heads.keys
    is_short = sight.length or min(reach, sight.window or reach) <= SEGMENT_TOKENS
    if is_short or (block_rows > 1 and 2 * blocks * programs > wanted_programs):
        return AttentionPlan(block_rows, tiles, blocks)
    segments, room = cdiv(reach, SEGMENT_TOKENS), BLOCK_ROWS * cdiv(context, SEGMENT_TOKENS)
    band = min(blocks, room // (block_rows * segments))
    shares = cdiv(wanted_programs, programs * min(band, _MOST_BLOCKS_COUNTED))
    return AttentionPlan(block_rows, tiles, band, max(1, min(segments, shares)), segments, room)
