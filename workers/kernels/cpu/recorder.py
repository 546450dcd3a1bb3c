"""Noting the kernels that a run names, and the memory that they share."""

import struct
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from tf_actor.workers.kernels.cpu import experts
from tf_actor.workers.kernels.cpu.compiler import Kernel
from tf_actor.workers.kernels.cpu.team import Program, Team
from tf_actor.workers.kernels.interface import Routing, most_expert_blocks, strided

MATMUL_BLOCK_ROWS = 96  # whole tiles, and few enough to stay in L2 while the panels stream past


class Recorder:
    def __init__(self, threads: int) -> None:
        self.team = Team(threads)
        self._program = Program()
        self._steps: list[Callable[[], None]] = []
        self._recorded: dict[Hashable, list[Callable[[], None]]] = {}
        self._workspace = torch.empty(0)

    def run(self, calls: Callable[[], None], replay_key: Hashable | None) -> None:
        for step in self._recorded.get(replay_key) or self.record(calls, replay_key):
            step()

    def record(self, calls: Callable[[], None], replay_key: Hashable | None) -> list[Callable[[], None]]:
        self._steps, self._program = [], Program()
        calls()
        self._end_program()
        if replay_key is not None:
            self._recorded[replay_key] = self._steps
        return self._steps

    def forget(self) -> None:
        self._recorded.clear()

    def add(self, kernel: Kernel, items: int, *arguments: int | Tensor) -> None:
        self._program.add(kernel, items, *arguments)

    def call(self, function: Callable[[], None]) -> None:
        self._end_program()
        self._steps.append(function)

    def _end_program(self) -> None:
        self._steps.append(partial(self.team.run, self._program))
        self._program = Program()

    def room(self, floats: int) -> Tensor:
        """Memory for one operation's own use. Programs that point into an outgrown one keep it alive."""
        if floats > len(self._workspace):
            self._workspace = torch.empty(2 * floats)
        return self._workspace

    def route(
        self, chooser: Kernel, scores: Tensor, chosen: int, count: int, *arguments: int | Tensor
    ) -> Routing:
        """Give each row `chosen` of `count` experts, with a kernel that takes these further arguments."""
        rows, pairs = len(scores), len(scores) * chosen
        places, sources = torch.empty(rows, chosen, dtype=torch.int32), torch.empty(pairs, dtype=torch.int32)
        weights = torch.empty(rows, chosen)
        blocks = places.new_empty(most_expert_blocks(pairs, count, MATMUL_BLOCK_ROWS), 3)
        self.add(chooser, rows, *strided(scores), scores.shape[1], chosen, *arguments, places, weights)
        self.add(
            experts.arrange, 1, places, sources, pairs, chosen, count, blocks, len(blocks), MATMUL_BLOCK_ROWS
        )
        return Routing(places, weights, blocks, MATMUL_BLOCK_ROWS, sources)


def bits(value: float) -> int:
    """Kernels take only integers and pointers."""
    return int.from_bytes(struct.pack("<f", value), "little")


def optional(tensor: Tensor | None) -> tuple[Tensor | int, int]:
    return (0, 0) if tensor is None else (tensor, 1)
