"""Launching Triton kernels, and making the memory between them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from tf_actor.workers.kernels.cuda import experts
from tf_actor.workers.kernels.cuda.executors import Executor
from tf_actor.workers.kernels.cuda.tiles import cdiv, expert_block_rows, next_power_of_2
from tf_actor.workers.kernels.interface import Batch, Routing, most_expert_blocks, strided

COLUMN_STEP = 1024
"""What a program takes of a row, in kernels that treat each column by itself."""

_PROGRAMS_PER_PROCESSOR = 2
_ARRANGING_STEP = 512


class Dispatcher:
    def __init__(self, executor: Executor) -> None:
        self._executor, self.launch = executor, executor.launch
        self.has_warp_groups = executor.has_warp_groups
        self.wanted_programs = _PROGRAMS_PER_PROCESSOR * executor.processors
        """Work is split until there are this many."""

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._executor.dtype, device=self._executor.device)

    def route(
        self, chooser: Any, scores: Tensor, batch: Batch, chosen: int, count: int, *arguments: object
    ) -> Routing:
        """Give each row `chosen` of `count` experts, with a kernel that takes these further arguments."""
        rows = scores.shape[0]
        pairs, block_rows = rows * chosen, expert_block_rows(rows * chosen, count)
        choices, places = (self.empty(rows, chosen, dtype=torch.int32) for _ in range(2))
        weights, sources = self.empty(rows, chosen, dtype=torch.float32), self.empty(pairs, dtype=torch.int32)
        blocks = self.empty(most_expert_blocks(pairs, count, block_rows), 3, dtype=torch.int32)
        choosing = *strided(scores), choices, weights, batch.live, chosen, *arguments
        padded = next_power_of_2(max(16, chosen, scores.shape[1]))
        self.launch(chooser, (rows,), *choosing, WIDTH=scores.shape[1], PADDED=padded, num_warps=1)
        arranging = choices, pairs, places, sources, blocks, len(blocks), chosen, block_rows, _ARRANGING_STEP
        self.launch(experts.arrange, (count,), *arranging, num_warps=8)
        return Routing(places, weights, blocks, block_rows, sources)


def blocks_of(
    rows: int, routing: Routing | None, block_rows: int
) -> tuple[int, Tensor | None, Tensor | None]:
    """How many blocks a product has, and `Routing`'s tables if it has them."""
    if routing:
        return routing.blocks.shape[0], routing.blocks, routing.sources
    return cdiv(rows, block_rows), None, None


@cache
def widths(width: int) -> dict[str, int]:
    return {"WIDTH": width, "PADDED": max(16, next_power_of_2(width))}
