"""MXFP4: E2M1 codes, with a power of two for every 32 inputs."""

import math

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import MXFP4_GROUP
from tf_actor.workers.checkpoint_files import TensorFiles
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.quantised import Encoding, Quantised
from tf_actor.workers.noise import Noise

_CODE_SPREAD, _SCALE_SPREAD, _EXPONENT_BIAS = 2.9, 0.25, 127


class Mxfp4Format(PlainFormat):
    def holds(self, files: TensorFiles, layer: str) -> bool:
        return files.dtype_of(f"{layer}.weight") in ("I8", "U8")

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        codes = files.read_checked(f"{layer}.weight", (outputs, inputs // 2), (torch.int8, torch.uint8))
        scales = files.read_checked(
            f"{layer}.scale", (outputs, inputs // MXFP4_GROUP), (torch.float8_e8m0fnu,)
        )
        return _matrix(codes.view(torch.uint8), scales.view(torch.uint8))

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        """A group's scale is one of the two powers of two nearest to what is wanted."""
        mean = _EXPONENT_BIAS + math.log2(spread / _CODE_SPREAD) + 0.5
        shape = (outputs, inputs // MXFP4_GROUP)
        scales = noise.uniform(f"{layer}.scale", *shape, spread=_SCALE_SPREAD, mean=mean, dtype=torch.uint8)
        return _matrix(noise.octets(layer, outputs, inputs // 2), scales)


def read_stacked(files: TensorFiles, name: str, experts: int, outputs: int, inputs: int) -> list[Quantised]:
    """Read each expert's matrix from two tensors that hold them all."""
    shape = experts, outputs, inputs // MXFP4_GROUP
    codes = files.read_checked(f"{name}_blocks", (*shape, MXFP4_GROUP // 2), (torch.uint8,))
    return list(map(_matrix, codes.flatten(2), files.read_checked(f"{name}_scales", shape, (torch.uint8,))))


def _matrix(codes: Tensor, exponents: Tensor) -> Quantised:
    return Quantised(codes, exponents, MXFP4_GROUP, Encoding.MXFP4)
