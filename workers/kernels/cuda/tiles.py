"""How a product is cut into tiles, and which of them a program takes.

A tile is some outputs by some rows. Its shape never changes the order in which an output's inputs are summed.
The weights are the tensor cores' first operand, which they take from registers: so a quantised weight is unpacked
once, where it is used, and a round's few rows are the narrow side, which needs little padding.
"""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

ROW_CLASSES = 16, 32, 64, 128, 256, 384, 512, 768, 1024
"""Batches up to each of these sizes, and those beyond, have a tiling of their own."""

FEW_ROWS, SOME_ROWS, MANY_ROWS = 16, 32, 64
"""The rows of a tile of an expert's pairs."""

AWAIT_PRODUCTS = "wgmma.wait_group.sync.aligned 0;"
_AWAIT_PRODUCTS = tl.constexpr(AWAIT_PRODUCTS)

_MOST_REGISTERS = 255
_TILE_OVERHEAD = 6000
"""A program takes as long as if its tile had this many more results. Measured on an H100."""
_BLOCKS_TOGETHER = tl.constexpr(8)


def cdiv(count: int, unit: int) -> int:
    """Triton's own takes microseconds, as does its `next_power_of_2`."""
    return -(-count // unit)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    @cache  # noqa: B019 (tilings are few, and last for ever)
    def constants(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        if self.rows >= FEW_ROWS * self.warps:
            # Shared memory limits how many of these run at once, so the assembler need not spill to fit in more.
            shape["maxnreg"] = _MOST_REGISTERS
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


Tilings = tuple[Tiling, ...]
"""From the smallest up. The first two are for up to `FEW_ROWS` and `MANY_ROWS`."""


@cache
def tiling_for(rows: int, columns: int, tilings: Tilings, processors: int) -> Tiling:
    """The one whose waves of programs end soonest.

    The most rows of the class decide, so that one batch of each class meets every variant.
    """
    if rows <= MANY_ROWS:
        return tilings[rows > FEW_ROWS]
    most = (*ROW_CLASSES, 2 * ROW_CLASSES[-1])[bisect_left(ROW_CLASSES, rows)]

    def time_of(tiling: Tiling) -> int:
        waves = cdiv(cdiv(most, tiling.rows) * cdiv(columns, tiling.columns), max(1, processors))
        return waves * (tiling.rows * tiling.columns + _TILE_OVERHEAD)

    return min(tilings[1:], key=time_of)


def expert_block_rows(pairs: int, experts: int) -> int:
    """Short blocks while most experts' pairs fit in one, since each further block unpacks the weights again."""
    return next((rows for rows in (FEW_ROWS, SOME_ROWS) if pairs <= experts * rows * 3 // 4), MANY_ROWS)


@triton.jit
def dot_of_unpacked(weights: tl.tensor, inputs: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Hopper's tensor cores read these weights' registers in the background, so the product is waited for.

    Otherwise the assembler unpacks the next weights into the same registers too soon (Triton's issue 9433).
    """
    sums = tl.dot(weights, tl.trans(inputs), sums)
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise(_AWAIT_PRODUCTS, "=r", [], tl.int32, is_pure=False, pack=1)
    return sums


@triton.jit
def block_of(
    block: tl.tensor, rows: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a block's first row, its end and its expert. Without `Routing.blocks`, the rows are cut evenly."""
    if blocks is None:
        first, end, expert = block * ROWS, tl.minimum(rows, block * ROWS + ROWS), block * 0
    else:
        first, expert = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 2)
        end = first + tl.load(blocks + 3 * block + 1)
    return first, end, expert


@triton.jit
def own_tile(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The program's block of rows and tile of outputs.

    Programs that run together take a few neighbouring blocks across the tiles, so they share rows and weights in L2.
    """
    band = tl.program_id(0) // (_BLOCKS_TOGETHER * tiles)
    within = tl.program_id(0) % (_BLOCKS_TOGETHER * tiles)
    height = tl.minimum(tl.num_programs(0) // tiles - band * _BLOCKS_TOGETHER, _BLOCKS_TOGETHER)
    return band * _BLOCKS_TOGETHER + within % height, within // height
