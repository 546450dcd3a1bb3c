"""How attention's work is shared among programs. Only the length of a step changes any bit."""

from functools import cache, lru_cache
from typing import NamedTuple

from tf_actor.workers.kernels.cuda.attention import BAND_ROWS, count_segments
from tf_actor.workers.kernels.cuda.tiles import cdiv, next_power_of_2
from tf_actor.workers.kernels.interface import Heads

BLOCK_ROWS = 128

_SHORT_SIGHT = 1024
"""Sharing out so few keys costs a chunk more than it gains."""
_MOST_BLOCKS_COUNTED = 4
"""So one long context among short ones still gets a quarter of the programs that are wanted."""
_LEAST_BUSY = 0.8
_WAVES = 4
"""Segments differ in length, so the programs that share them must be many, for all processors to end together."""


class ChunkPlan(NamedTuple):
    block_rows: int
    """The most that a block can have."""
    tiles: int
    """Each block has this many for each key head."""
    band_blocks: int
    """Blocks go in bands of this many, whose partials fit in the room."""
    shares: int = 1
    segments: int = 0
    """If programs share a tile's segments, the most that it can have."""


@cache
def attention_tiling(width: int, has_warp_groups: bool, is_decoding: bool) -> dict[str, int]:
    """Wide heads take smaller tiles, to fit in registers and shared memory.

    Where several warps share a row, chunks and rounds must have one tiling to sum it in one order.
    """
    if width > 512:
        return _tiling(16, 32, warps=8, stages=1)
    if has_warp_groups:
        return _warp_group_tiling(width, is_decoding)
    if width > 256:
        return _tiling(32, 32, warps=8, stages=1)
    if width > 128:
        return _tiling(32, 32, warps=4, stages=2)
    return _tiling(64, 32 if width > 64 else 64, warps=4, stages=3)


def _warp_group_tiling(width: int, is_decoding: bool) -> dict[str, int]:
    """Warp groups read keys straight from shared memory, which leaves registers for a longer step."""
    if width > 256:
        return _tiling(64, 32, warps=8, stages=2, by_groups=True)
    if is_decoding:
        return _tiling(64, 64, warps=4, stages=3, by_groups=True)
    two_at_once = {"maxnreg": 128} if width <= 64 else {}
    return _tiling(128, 64, warps=8, stages=2 if width > 128 else 3, by_groups=True) | two_at_once


def _tiling(tile: int, step: int, warps: int, stages: int, by_groups: bool = False) -> dict[str, int]:
    return {"TILE": tile, "STEP": step, "WARP_GROUPS": by_groups, "num_warps": warps, "num_stages": stages}


def band_rows(width: int) -> int:
    """So many rows' partials are held at once. Wide heads get fewer, so that their room is no larger."""
    return max(BLOCK_ROWS, min(BAND_ROWS, BAND_ROWS * 128 // next_power_of_2(width)))


def decoding_grid(heads: Heads, rows: int, segments: int, tile: int, wanted_programs: int) -> tuple[int, int]:
    programs = cdiv(heads.queries // heads.keys, tile) * heads.keys
    return programs, max(1, min(rows * segments, _WAVES * wanted_programs // programs))


@lru_cache(maxsize=8)
def plan_chunk(
    heads: Heads, rows: int, blocks: int, reach: int, window: int, tile: int, wanted_programs: int
) -> ChunkPlan:
    block_rows = min(BLOCK_ROWS, rows - blocks + 1)
    tiles = cdiv(block_rows * heads.queries // heads.keys, tile)
    programs, is_short = tiles * heads.keys, min(reach, window or reach) <= _SHORT_SIGHT
    with_rows = max(blocks, cdiv(rows * heads.queries // heads.keys, tile)) * heads.keys
    if is_short or _fills(with_rows, wanted_programs // 2):
        return ChunkPlan(block_rows, tiles, blocks)
    segments, band = count_segments(reach), min(blocks, band_rows(heads.width) // block_rows)
    shares = cdiv(_WAVES * wanted_programs, programs * min(band, _MOST_BLOCKS_COUNTED))
    return ChunkPlan(block_rows, tiles, band, min(segments, shares), segments)


def _fills(programs: int, processors: int) -> bool:
    """Whether few processors are idle, in all the waves that these programs take."""
    return not processors or programs >= _LEAST_BUSY * cdiv(programs, processors) * processors
