"""A checkpoint's tensors, made up on the device in the format that its config declares."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from tf_actor.protocol.model import MXFP4_GROUP, ModelSpec, StoredFormat
from tf_actor.workers.checkpoint import check_trellis_sides, fp8_block
from tf_actor.workers.dummy import layout
from tf_actor.workers.dummy.noise import Noise
from tf_actor.workers.kernels.quantised import Encoding, Matrix, Quantised
from tf_actor.workers.kernels.trellis import TILE, Trellis

_LAYER = re.compile(r"(?:model\.(?:text_model\.)?)?layers\.(\d+)\.")

# A sign, a mantissa and one of four exponents: from 2 to 30, and never E4M3's NaN.
_FP8_RANDOM_BITS, _FP8_RAISED_BITS, _FP8_SPREAD = 0b1001_1111, 0b0100_0000, 13.5
_FP4_SPREAD = 2.9
_EXPONENT_BIAS = 127
_SCALE_SPREAD = 0.25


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
            return self._fp8(layer, outputs, inputs, format)
        return self.read(f"{layer}.weight", outputs, inputs)

    def has_trellis(self, layer: str) -> bool:
        return layout.trellis_bits(layer, self._spec) > 0

    def read_trellis(self, layer: str, outputs: int, inputs: int) -> Trellis:
        """Any bits are a valid trellis, and the codebook's values have a size near 1."""
        check_trellis_sides(layer, outputs, inputs)
        tile_bytes = TILE * TILE * layout.trellis_bits(layer, self._spec) // 8
        tiles = self._noise.octets(layer, inputs // TILE, outputs // TILE, tile_bytes).view(torch.int16)
        size = layout.spread_of(layer, 1, self._spec)
        return Trellis(
            tiles,
            self._noise.uniform(f"{layer}.suh", inputs, spread=inputs**-0.5, dtype=torch.float16),
            self._noise.uniform(f"{layer}.svh", outputs, spread=size, dtype=torch.float16),
        )

    def read_mxfp4(self, name: str, experts: int, outputs: int, inputs: int) -> list[Matrix]:
        return [self._fp4(f"{name}.{expert}", outputs, inputs) for expert in range(experts)]

    def _fp4(self, layer: str, outputs: int, inputs: int) -> Quantised:
        """A group's scale is one of the two powers of two nearest to what is wanted."""
        wanted = _EXPONENT_BIAS + math.log2(layout.spread_of(layer, inputs, self._spec) / _FP4_SPREAD)
        shape = outputs, inputs // MXFP4_GROUP
        exponents = self._noise.uniform(
            f"{layer}.scale", *shape, spread=_SCALE_SPREAD, mean=wanted + 0.5, dtype=torch.uint8
        )
        codes = self._noise.octets(layer, outputs, inputs // 2)
        return Quantised(codes, exponents, MXFP4_GROUP, Encoding.MXFP4)

    def _fp8(self, layer: str, outputs: int, inputs: int, format: StoredFormat) -> Quantised:
        """In memory every output has scales of its own, however many share them on the disk."""
        _, group = fp8_block(format, 1, inputs)
        mean, shape = (
            layout.spread_of(layer, inputs, self._spec) / _FP8_SPREAD,
            (outputs, -(-inputs // group)),
        )
        scales = self._noise.uniform(
            f"{layer}.scale", *shape, spread=_SCALE_SPREAD * mean, mean=mean, dtype=torch.float32
        )
        codes = self._noise.octets(layer, outputs, inputs, keep=_FP8_RANDOM_BITS, raised=_FP8_RAISED_BITS)
        return Quantised(codes, scales, group, Encoding.FP8)

    def _note_progress(self, name: str) -> None:
        """A layer counts once its first norm is read, since a few other tensors are read out of order."""
        layer = _LAYER.match(name) if "norm" in name else None
        if self._on_progress and layer and int(layer[1]) >= self._layers_begun:
            self._layers_begun = int(layer[1]) + 1
            self._on_progress(self._layers_begun, self._spec.layers)
