"""How attention's work is shared among programs. No choice made here changes a bit."""

from typing import NamedTuple

from triton import cdiv

from tf_actor.workers.kernels.cuda.attention import SEGMENT_TOKENS
from tf_actor.workers.kernels.interface import Batch, Heads, Sight

BLOCK_ROWS = 64

_BAND_PARTIALS = 64 * 256
"""The partials that a query head may have in memory at once, unless one block has more. Blocks go in bands to fit."""
_SHARE_FOR_ONE_BLOCK = 4
"""One long context among short ones still gets a quarter of the programs that are wanted."""


class AttentionPlan(NamedTuple):
    block_rows: int
    """The most that a block can have."""
    tiles: int
    """For each block and key head."""
    band_blocks: int
    segments: int = 0
    """If programs share a tile's segments, the most that it can have."""
    shares: int = 1

    @property
    def partials(self) -> int:
        return self.band_blocks * self.block_rows * self.segments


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
    heads: Heads, sight: Sight, batch: Batch, reach: int, tile: int, wanted_programs: int
) -> AttentionPlan:
    """A round is always shared out, since its recording cannot know how uneven its contexts will be."""
    blocks, segments = len(batch.blocks), cdiv(reach, SEGMENT_TOKENS)
    block_rows = 1 if batch.reach is None else min(BLOCK_ROWS, batch.rows - blocks + 1)
    tiles = cdiv(block_rows * heads.queries // heads.keys, tile)
    programs = tiles * heads.keys
    is_short = sight.length or min(reach, sight.window or reach) <= SEGMENT_TOKENS
    if is_short or (block_rows > 1 and 2 * blocks * programs > wanted_programs):
        return AttentionPlan(block_rows, tiles, blocks)
    band = min(blocks, max(1, _BAND_PARTIALS // (block_rows * segments)))
    shares = cdiv(wanted_programs, programs * min(band, _SHARE_FOR_ONE_BLOCK))
    return AttentionPlan(block_rows, tiles, band, segments, max(1, min(segments, shares)))
