"""The activations of rows that have stopped between two steps."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.steps import band_rows


class Parking:
    """A chunk's rows lie in the model's buffers after `offset` others, and only those of the bands that run."""

    def __init__(self, carried: Sequence[Tensor]) -> None:
        self._carried = carried
        self._parked: dict[int, list[Tensor]] = {}
        self.row_bytes = sum(tensor[0].nbytes for tensor in carried)

    def park(self, groups: Sequence[Rows], bands: range, offset: int) -> None:
        for group in groups:
            if group.slot not in self._parked:
                self._parked[group.slot] = [
                    each.new_empty(group.count, *each.shape[1:]) for each in self._carried
                ]
        for running, parked in self._pairs(groups, bands, offset):
            parked.copy_(running)

    def unpark(self, groups: Sequence[Rows], bands: range, offset: int) -> None:
        for running, parked in self._pairs(groups, bands, offset):
            running.copy_(parked)

    def release(self, slot: int) -> None:
        self._parked.pop(slot, None)

    def _pairs(self, groups: Sequence[Rows], bands: range, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        for group in groups:
            rows = band_rows(group.count, bands)
            for running, parked in zip(self._carried, self._parked[group.slot], strict=True):
                yield running[offset : offset + len(rows)], parked[rows.start : rows.stop]
            offset += len(rows)
