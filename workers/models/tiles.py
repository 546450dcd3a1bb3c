"""Each slot's encoded tiles, from their encoding until its chunks have read them."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import HELD_TILES, Vision
from tf_actor.protocol.messages.to_worker import Encode, Rows
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.vision import ImageEncoder


class Tiles:
    def __init__(self, builder: Builder, vision: Vision) -> None:
        kernels, load = builder.kernels, builder.load
        self._kernels, self._vision = kernels, vision
        self._encoder = ImageEncoder(builder, vision)
        shape = load.slots, HELD_TILES, vision.tile_tokens, load.spec.hidden_size
        self._tokens = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
        self._positions: dict[int, dict[int, int]] = {}
        """For each slot and place, this says where the tile stands in its prompt."""

    @property
    def nbytes(self) -> int:
        """No upload is larger."""
        return self._vision.bytes_of(self._vision.most_tokens)

    def warm_up(self) -> None:
        """Run the first, a middle and the last stage, at each size that takes another variant of a kernel."""
        vision, side = self._vision, self._vision.side
        self._encoder.begin(bytes(vision.tile_bytes))
        sizes = {-(-rows // side) for rows in self._kernels.warm_up_chunks(vision.patches)}
        for lines in sorted(sizes | {vision.merged}):
            for stage in sorted({0, 1, vision.layers}):
                self._encoder.run(stage * side, stage * side + lines, self._tokens[0, 0])

    def forget(self, slot: int) -> None:
        self._positions.pop(slot, None)

    def encode(self, task: Encode) -> None:
        if task.first_step == 0:
            self._encoder.begin(task.pixels)
        self._encoder.run(task.first_step, task.end_step, self._tokens[task.rows.slot, task.place])
        if task.end_step == self._vision.steps:
            self._positions.setdefault(task.rows.slot, {})[task.place] = task.rows.start

    def are_among(self, groups: Iterable[Rows]) -> bool:
        """Whether any of these rows belongs to a tile."""
        return any(
            position < rows.start + rows.count and rows.start < position + self._vision.tile_tokens
            for rows in groups
            for position in self._positions.get(rows.slot, {}).values()
        )

    def embed(self, rows: Rows, hidden: Tensor) -> None:
        """Overwrite the embeddings of those rows that belong to a tile. This names kernels."""
        for target, source in self._overlaps(rows, hidden):
            self._kernels.call(partial(_copy, target, source))

    def _overlaps(self, rows: Rows, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for place, position in self._positions.get(rows.slot, {}).items():
            first = max(rows.start, position)
            count = min(rows.start + rows.count, position + self._vision.tile_tokens) - first
            if count > 0:
                source = self._tokens[rows.slot, place].narrow(0, first - position, count)
                yield hidden.narrow(0, first - rows.start, count), source


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)
