"""Describing a task's rows to the kernels, in buffers whose addresses never change."""

from collections.abc import Sequence

import torch

from tf_actor.protocol.to_worker import Rows
from tf_actor.workers.kernels.interface import Batch, Kernels


class BatchBuffers:
    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels = kernels
        self._staged = torch.zeros(5, max_rows, dtype=torch.int32)
        self._table = torch.zeros_like(self._staged, device=kernels.device)

    def describe(self, groups: Sequence[Rows], sampling: bool) -> Batch:
        slots: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        sampled: list[int] = []
        block_rows = self._kernels.block_rows
        for group in groups:
            for offset in range(0, group.count, block_rows):
                blocks += len(slots) + offset, min(block_rows, group.count - offset)
            slots += [group.slot] * group.count
            positions += range(group.start, group.start + group.count)
            if sampling:
                sampled += range(len(slots) - group.outputs, len(slots))
        staged = self._staged.numpy()
        staged[0, : len(slots)] = slots
        staged[1, : len(slots)] = positions
        staged[2, : len(sampled)] = sampled
        staged[3:].reshape(-1)[: len(blocks)] = blocks
        self._kernels.host.upload(self._table, self._staged)
        return Batch(
            slots=self._table[0, : len(slots)],
            positions=self._table[1, : len(slots)],
            sampled_rows=self._table[2, : len(sampled)],
            blocks=self._table[3:].view(-1, 2)[: len(blocks) // 2],
        )
