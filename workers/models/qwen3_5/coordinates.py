"""Each row's rotary coordinates, which the host works out as the row enters the first layer.

They are time, line and column. Text counts up in all three. An image's tokens share one time, from which their lines
and columns count, and the text after it goes on from the end of its longer side.
"""

from collections.abc import Sequence

import numpy as np
import torch

from tf_actor.protocol.families.qwen3_5.shape import AXES
from tf_actor.protocol.messages.generation import Grid
from tf_actor.protocol.messages.to_worker import Open, Rows
from tf_actor.workers.models.base import HostInputs
from tf_actor.workers.models.builder import Builder


class _Layout:
    """These are the coordinates of one sequence."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.early = np.empty((grids[-1].position + grids[-1].length if grids else 0, AXES), np.int32)
        """They reach to the end of its last image."""
        self.lag = 0
        """Those after that are this far behind their positions."""
        end = 0
        for grid in grids:
            self.early[end : grid.position] = np.arange(end - self.lag, grid.position - self.lag)[:, None]
            end, inside = grid.position + grid.length, np.arange(grid.length)
            offsets = np.stack([0 * inside, inside // grid.columns, inside % grid.columns], axis=1)
            self.early[grid.position : end] = grid.position - self.lag + offsets
            self.lag += grid.length - max(grid.columns, grid.length // grid.columns)


class Coordinates(HostInputs):
    layers = (0,)

    def __init__(self, builder: Builder) -> None:
        self._host = builder.kernels.host
        self._layouts: dict[int, _Layout] = {}
        self.of_rows = torch.zeros(
            builder.load.max_rows, AXES, dtype=torch.int32, device=builder.kernels.device
        )
        """Rows that pad a round keep earlier coordinates, which are as valid as any."""
        self.nbytes = self.of_rows.nbytes

    def open(self, request: Open) -> None:
        self._layouts[request.slot] = _Layout(request.grids)

    def upload(self, layer: int, groups: Sequence[Rows]) -> None:
        counts: list[int] = []
        in_images: list[tuple[int, np.ndarray]] = []
        for rows in groups:
            layout, end = self._layouts[rows.slot], rows.start + rows.count
            if rows.start < len(layout.early):
                in_images.append((len(counts), layout.early[rows.start : end]))
            counts += range(rows.start - layout.lag, end - layout.lag)
        own = np.array(counts, np.int32)[:, None].repeat(AXES, axis=1)
        for first, early in in_images:
            own[first : first + len(early)] = early
        self._host.upload(self.of_rows[: len(own)], torch.from_numpy(own))
