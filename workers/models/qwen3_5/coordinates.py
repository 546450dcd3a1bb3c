"""Each row's rotary coordinates, which the host works out as the row enters the first layer."""

from collections.abc import Sequence

import torch

from tf_actor.protocol.families.qwen3_5.shape import AXES
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.models.base import HostInputs
from tf_actor.workers.models.builder import Builder


class Coordinates(HostInputs):
    layers = (0,)

    def __init__(self, builder: Builder) -> None:
        self._host = builder.kernels.host
        self.of_rows = torch.zeros(
            builder.load.max_rows, AXES, dtype=torch.int32, device=builder.kernels.device
        )
        """Rows that pad a round keep earlier coordinates, which are as valid as any."""
        self.nbytes = self.of_rows.nbytes

    def upload(self, layer: int, groups: Sequence[Rows]) -> None:
        positions = [at for rows in groups for at in range(rows.start, rows.start + rows.count)]
        own = torch.tensor(positions, dtype=torch.int32)[:, None].expand(-1, AXES)
        self._host.upload(self.of_rows[: len(positions)], own.contiguous())
