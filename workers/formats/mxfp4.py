"""MXFP4: E2M1 codes, with a power of two for every 32 inputs."""

import math

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import MX_GROUP
from tf_actor.workers.checkpoint_files import TensorFiles
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.quantised import Encoding, Quantised
from tf_actor.workers.noise import Noise

CODE_SPREAD, _SCALE_SPREAD, _EXPONENT_BIAS = 2.9, 0.25, 127


class Mxfp4Format(PlainFormat):
    def holds(self, files: TensorFiles, layer: str) -> bool:
        """The first is how DeepSeek stores it, and the second how compressed-tensors does."""
        if f"{layer}.scale" in files:
            return files.dtype_of(f"{layer}.weight") in ("I8", "U8")
        return files.dtype_of(f"{layer}.weight_packed") == files.dtype_of(f"{layer}.weight_scale") == "U8"

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        name, shape = files.first_of(layer, "scale", "weight_scale"), (outputs, inputs // MX_GROUP)
        scales = files.read_checked(name, shape, (torch.float8_e8m0fnu, torch.uint8))
        return _matrix(read_codes(files, layer, outputs, inputs), scales.view(torch.uint8))

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        """A group's scale is one of the two powers of two nearest to what is wanted."""
        mean = _EXPONENT_BIAS + math.log2(spread / CODE_SPREAD) + 0.5
        shape = (outputs, inputs // MX_GROUP)
        scales = noise.uniform(f"{layer}.scale", *shape, spread=_SCALE_SPREAD, mean=mean, dtype=torch.uint8)
        return _matrix(noise.octets(layer, outputs, inputs // 2), scales)


def read_codes(files: TensorFiles, layer: str, outputs: int, inputs: int) -> Tensor:
    name = files.first_of(layer, "weight_packed", "weight")
    return files.read_checked(name, (outputs, inputs // 2), (torch.int8, torch.uint8)).view(torch.uint8)


def read_stacked(files: TensorFiles, name: str, experts: int, outputs: int, inputs: int) -> list[Quantised]:
    """Read each expert's matrix from two tensors that hold them all."""
    shape = experts, outputs, inputs // MX_GROUP
    codes = files.read_checked(f"{name}_blocks", (*shape, MX_GROUP // 2), (torch.uint8,))
    return list(map(_matrix, codes.flatten(2), files.read_checked(f"{name}_scales", shape, (torch.uint8,))))


def _matrix(codes: Tensor, exponents: Tensor) -> Quantised:
    return Quantised(codes, exponents, MX_GROUP, Encoding.MXFP4)
