"""A checkpoint's tensors, made up on the device in the format that its config declares."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import ModelSpec, StoredFormat
from tf_actor.workers.checkpoint import check_trellis_sides, fp8_block
from tf_actor.workers.dummy import layout
from tf_actor.workers.dummy.matrices import random_fp8, random_mxfp4, random_trellis
from tf_actor.workers.dummy.noise import Noise
from tf_actor.workers.formats.exl3 import Trellis
from tf_actor.workers.formats.quantised import Matrix, Quantised

_LAYER = re.compile(r"(?:model\.(?:text_model\.)?)?layers\.(\d+)\.")


class RandomWeights:
    def __init__(
        self, spec: ModelSpec, device: torch.device, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        self._spec, self._on_progress = spec, on_progress
        self._noise, self._host_noise = Noise(device), Noise(torch.device("cpu"))
        self._layers_begun = 0

    def read(self, name: str, *shape: int) -> Tensor:
        """Vectors are tiny, and models rearrange them on the host."""
        self._note_progress(name)
        inputs = shape[1] if len(shape) == 3 else math.prod(shape[1:])  # experts are stored inputs first
        noise = self._noise if len(shape) > 1 else self._host_noise
        return noise.uniform(name, *shape, spread=layout.spread_of(name, inputs, self._spec))

    def read_indexes(self, name: str, shape: tuple[int, ...], count: int) -> Tensor:
        """No row has an index twice."""
        *rows, columns = shape
        first = self._host_noise.octets(name, *rows, 4).view(torch.int32) % count
        return (first + torch.arange(columns, dtype=torch.int32) * (count // columns)) % count

    def read_matrix(self, layer: str, outputs: int, inputs: int, format: StoredFormat | None) -> Matrix:
        if format and format.fp4_experts and layout.is_routed_expert(layer):
            return self._fp4(layer, outputs, inputs)
        if format and format.encoding == "fp8" and layout.is_fp8(layer):
            spread, (_, group) = layout.spread_of(layer, inputs, self._spec), fp8_block(format, 1, inputs)
            return random_fp8(self._noise, layer, outputs, inputs, spread, group)
        return self.read(f"{layer}.weight", outputs, inputs)

    def has_trellis(self, layer: str) -> bool:
        return layout.trellis_bits(layer, self._spec) > 0

    def read_trellis(self, layer: str, outputs: int, inputs: int) -> Trellis:
        check_trellis_sides(layer, outputs, inputs)
        spread, bits = layout.spread_of(layer, inputs, self._spec), layout.trellis_bits(layer, self._spec)
        return random_trellis(self._noise, layer, outputs, inputs, spread, bits)

    def read_mxfp4(self, name: str, experts: int, outputs: int, inputs: int) -> list[Matrix]:
        return [self._fp4(f"{name}.{expert}", outputs, inputs) for expert in range(experts)]

    def tied_layers(self, embedding: str, head: str) -> tuple[str, str]:
        return embedding, embedding

    def unused(self) -> list[str]:
        return []

    def _fp4(self, layer: str, outputs: int, inputs: int) -> Quantised:
        return random_mxfp4(self._noise, layer, outputs, inputs, layout.spread_of(layer, inputs, self._spec))

    def _note_progress(self, name: str) -> None:
        """A layer counts once its first norm is read, since a few other tensors are read out of order."""
        layer = _LAYER.match(name) if "norm" in name else None
        if self._on_progress and layer and int(layer[1]) >= self._layers_begun:
            self._layers_begun = int(layer[1]) + 1
            self._on_progress(self._layers_begun, self._spec.layers)
