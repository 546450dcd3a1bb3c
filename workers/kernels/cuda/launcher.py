"""Launching Triton kernels, and making the memory between them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from tf_actor.workers.kernels.cuda import experts, matmul
from tf_actor.workers.kernels.cuda.executors import Executor
from tf_actor.workers.kernels.interface import Routing, most_expert_blocks, strided

_PROGRAMS_PER_PROCESSOR = 2
_ARRANGING_STEP = 128


class Launcher:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.wanted_programs = _PROGRAMS_PER_PROCESSOR * executor.processors
        """Work is split until there are this many."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        self._executor.enqueue(partial(kernel[grid], *arguments, enable_fp_fusion=False, **constants))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._executor.dtype, device=self._executor.device)

    def route(self, chooser: Any, scores: Tensor, x: Tensor, out: Tensor, *arguments: object) -> Routing:
        """Choose experts with a kernel that takes these further arguments, and copy the rows to their pairs."""
        (rows, count), pairs = scores.shape, len(out)
        chosen, block_count = pairs // rows, most_expert_blocks(pairs, count, matmul.FEW_ROWS)
        choices, places = (self.empty(rows, chosen, dtype=torch.int32) for _ in range(2))
        weights = self.empty(rows, chosen, dtype=torch.float32)
        blocks = self.empty(block_count, 3, dtype=torch.int32)
        choosing = *strided(scores), choices, weights, chosen, *arguments
        self.launch(chooser, (rows,), *choosing, **widths(count), num_warps=1)
        tiling = matmul.FEW_ROWS, next_power_of_2(count), _ARRANGING_STEP
        self.launch(experts.arrange, (count,), choices, pairs, places, blocks, block_count, *tiling)
        self.launch(experts.spread, (rows,), *strided(x), places, *strided(out), chosen, **widths(x.shape[1]))
        return Routing(places, weights, blocks)


def widths(width: int) -> dict[str, int]:
    return {"WIDTH": width, "PADDED": max(16, next_power_of_2(width))}
