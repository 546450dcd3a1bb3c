"""Describing a task's rows to recurrent layers, which take each slot's in order and cannot take one back.

So a guessed row writes no state, and its inputs are kept instead. Where the slot's next rows start shows how many
of the guesses were accepted, and those become the first steps of that run.
"""

from collections.abc import Sequence

import torch

from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.hybrid import Run
from tf_actor.workers.kernels.interface import Kernels


class Runs:
    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._host = kernels.host
        self._staged = torch.zeros(max_rows, len(Run), dtype=torch.int32)
        self._staged_array = self._staged.numpy()
        self.table = torch.zeros_like(self._staged, device=kernels.device)
        self._guessed: dict[int, range] = {}

    def upload(self, groups: Sequence[Rows], live_groups: int) -> None:
        """Empty runs follow the groups', up to one for each row. Those that pad a round write no state."""
        lines, row, earlier_steps = [], 0, 0
        for index, rows in enumerate(groups):
            accepted = self._accepted_before(rows)
            steps = accepted + rows.count
            certain = steps - len(rows.draft) if index < live_groups else 0
            lines.append(
                (rows.slot, rows.start - accepted, row - accepted, accepted, certain, steps, earlier_steps)
            )
            row, earlier_steps = row + rows.count, earlier_steps + steps
        self._staged_array[: len(lines)], self._staged_array[len(lines) : row] = lines, 0
        self._host.upload(self.table[:row], self._staged[:row])

    def finish(self, groups: Sequence[Rows]) -> None:
        """These rows have been sent through the last layer."""
        for rows in groups:
            end = rows.start + rows.count
            self._guessed[rows.slot] = range(end - len(rows.draft), end)

    def forget(self, slot: int) -> None:
        self._guessed.pop(slot, None)

    def _accepted_before(self, rows: Rows) -> int:
        guessed = self._guessed.get(rows.slot, range(0))
        accepted = guessed.index(rows.start - 1) + 1 if rows.start - 1 in guessed else 0
        assert accepted <= LONGEST_DRAFT
        return accepted
