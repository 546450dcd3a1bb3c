"""How a product is cut into tiles, and which of them a program takes.

A tile is some outputs by some rows. Its shape never changes the order in which an output's inputs are summed.
The weights are the tensor cores' first operand, which they take from registers: so a quantised weight is unpacked
once, where it is used, and a round's few rows are the narrow side, which needs little padding.
"""

from bisect import bisect_left
from typing import NamedTuple

import triton
import triton.language as tl

ROW_CLASSES = 16, 64, 256, 1024
"""Batches up to each of these sizes, and those beyond, have a tiling of their own."""

FEW_ROWS, MANY_ROWS = 16, 64
"""The rows of a tile of an expert's pairs, or of any EXL3 product."""

_MOST_REGISTERS = 255
_BLOCKS_TOGETHER = tl.constexpr(8)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def constants(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        if self.rows >= FEW_ROWS * self.warps:
            # Shared memory limits how many of these run at once, so the assembler need not spill to fit in more.
            shape["maxnreg"] = _MOST_REGISTERS
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


Tilings = tuple[Tiling, Tiling, Tiling, Tiling, Tiling]
"""The keys are classes of rows."""


def tiling_for(rows: int, columns: int, tilings: Tilings, wanted_programs: int) -> Tiling:
    """That of the rows' class, or a smaller one if it would leave processors idle.

    The fewest rows of the class decide, so that one batch of each class meets every variant.
    """
    index = bisect_left(ROW_CLASSES, rows)
    for tiling in reversed(tilings[2 : index + 1]):
        programs = triton.cdiv(ROW_CLASSES[index - 1] + 1, tiling.rows) * triton.cdiv(columns, tiling.columns)
        if 2 * programs >= wanted_programs:
            return tiling
    return tilings[min(index, 1)]


def expert_block_rows(pairs: int, experts: int) -> int:
    """Short blocks while most experts' pairs fit in one, since each further block unpacks the weights again."""
    return FEW_ROWS if pairs <= experts * FEW_ROWS * 3 // 4 else MANY_ROWS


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
