"""Describing a task's rows to the kernels, in buffers whose addresses never change."""

from collections.abc import Sequence

import torch

from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.interface import Batch, Kernels
from tf_actor.workers.runs import Runs

_LINES, _ALIGNMENT = 6, 4


class BatchBuffers:
    def __init__(self, kernels: Kernels, max_rows: int, runs: Runs | None = None) -> None:
        """Only a model with recurrent layers has `runs`."""
        self._kernels, self._runs = kernels, runs
        # Each line starts as well aligned as the first, so that the size of a table adds no variant of a kernel.
        self._staged = torch.zeros(_LINES, -(-max_rows // _ALIGNMENT) * _ALIGNMENT, dtype=torch.int32)
        self._staged_array = self._staged.numpy()
        self._table = torch.zeros_like(self._staged, device=kernels.device)
        self._rounds: dict[int, Batch] = {}
        self.nbytes = max(self._staged.nbytes, runs.table.nbytes if runs else 0)

    def describe(self, groups: Sequence[Rows], sampling: bool, riders: int = 0) -> Batch:
        """The first `riders` groups are a decode round's, with no drafts."""
        assert all(group.count == 1 for group in groups[:riders])
        counts = self._upload(groups, sampling, self._kernels.block_rows, len(groups))
        reach = max(group.start + group.count for group in groups)
        return self._view(*counts, len(groups), reach, riders)

    def describe_like_a_round(self, groups: Sequence[Rows]) -> Batch:
        """A round's recording can take these rows through the layers, though only some of them draw."""
        rows, sampled, _ = self._upload(groups, True, self._kernels.round_block_rows, len(groups))
        return self._view(rows, sampled, rows, rows, reach=None)

    def describe_round(self, groups: Sequence[Rows], padding: Sequence[Rows] = ()) -> Batch:
        """Its shape depends on the number of rows alone, so one recording serves any mix of streams and drafts."""
        rows, _, _ = self._upload([*groups, *padding], True, self._kernels.round_block_rows, len(groups))
        if rows not in self._rounds:
            self._rounds[rows] = self._view(rows, rows, rows, rows, reach=None)
        return self._rounds[rows]

    def _upload(
        self, groups: Sequence[Rows], sampling: bool, block_rows: int, live_groups: int
    ) -> tuple[int, int, int]:
        """Returns the numbers of rows, sampled rows and blocks. Empty blocks follow, up to one for each row."""
        slots: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        sampled: list[int] = []
        for group in groups:
            for offset in range(0, group.count, block_rows):
                blocks += len(slots) + offset, min(block_rows, group.count - offset)
            slots += [group.slot] * group.count
            positions += range(group.start, group.start + group.count)
            if sampling:
                sampled += range(len(slots) - group.outputs, len(slots))
        staged = self._staged_array
        staged[0, : len(slots)] = slots
        staged[1, : len(slots)] = positions
        staged[2, : len(sampled)] = sampled
        staged[3, 0] = sum(group.count for group in groups[:live_groups])
        staged[4:].reshape(-1)[: 2 * len(slots)] = blocks + [0] * (2 * len(slots) - len(blocks))
        self._kernels.host.upload(self._table, self._staged)
        if self._runs:
            self._runs.upload(groups, live_groups)
        return len(slots), len(sampled), len(blocks) // 2

    def _view(
        self, rows: int, sampled: int, blocks: int, runs: int, reach: int | None, riders: int = 0
    ) -> Batch:
        return Batch(
            slots=self._table[0, :rows],
            positions=self._table[1, :rows],
            sampled_rows=self._table[2, :sampled],
            live=self._table[3, :1],
            blocks=self._table[4:].view(-1, 2)[:blocks],
            reach=reach,
            riders=riders,
            runs=self._runs.table[:runs] if self._runs else None,
        )
