"""Each slot's encoded tiles, from their encoding until its chunks have read them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tf_actor.protocol.families.vision.declaration import offering_text_only
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.tiled import TiledVision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import Encode, Rows
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.idefics3 import Siglip
from tf_actor.workers.models.qwen3_5.tower import Tower
from tf_actor.workers.models.vision import ImageEncoder

_ENCODERS: dict[type[Vision], Callable[[Builder, Any], ImageEncoder]] = {
    TiledVision: Siglip,
    NativeVision: Tower,
}


class Tiles:
    def __init__(self, builder: Builder, vision: Vision) -> None:
        kernels, load = builder.kernels, builder.load
        self._kernels, self._vision = kernels, vision
        with offering_text_only():
            self._encoder = _ENCODERS[type(vision)](builder, vision)
        shape = load.slots, vision.held_tokens, load.spec.hidden_size
        self._tokens = torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)
        self._held: dict[int, dict[int, Rows]] = {}
        """For each slot and place, this says where the tile stands in its prompt."""
        self.nbytes = vision.bytes_of(vision.most_tokens)
        """No upload is larger."""

    def warm_up(self) -> None:
        """Run the first two and the last two stages, which have all the kernels between them."""
        vision = self._vision
        for tokens, steps in self._encoder.rehearsals():
            tile, stages = Tile(0, tokens, b"", bytes(vision.bytes_of(tokens))), range(vision.stage_count)
            for stage in sorted({*stages[:2], *stages[-2:]}):
                first = stage * vision.stage_steps(tokens)
                self._encoder.run(Encode.of(0, 0, tile, vision, range(first, first + steps)), self._tokens[0])

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)

    def encode(self, task: Encode) -> None:
        self._encoder.run(task, self._tokens[task.rows.slot, task.place :])
        if task.end_step == self._vision.steps_for(task.rows.count):
            self._held.setdefault(task.rows.slot, {})[task.place] = task.rows

    def are_among(self, groups: Iterable[Rows]) -> bool:
        """Whether any of these rows belongs to a tile."""
        return any(any(self._overlaps(rows)) for rows in groups)

    def embed(self, rows: Rows, hidden: Tensor) -> None:
        """Overwrite the embeddings of those rows that belong to a tile. This names kernels."""
        for row, place, count in self._overlaps(rows):
            source = self._tokens[rows.slot].narrow(0, place, count)
            self._kernels.call(partial(_copy, hidden.narrow(0, row, count), source))

    def _overlaps(self, rows: Rows) -> Iterator[tuple[int, int, int]]:
        """Yield the first row, the first place and the length of each run that a tile shares with these rows."""
        for place, tile in self._held.get(rows.slot, {}).items():
            first = max(rows.start, tile.start)
            if (count := min(rows.start + rows.count, tile.start + tile.count) - first) > 0:
                yield first - rows.start, place + first - tile.start, count


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)
