"""A random matrix in each quantised format. `spread` is the standard deviation of the values that it stands for."""

import math

import torch

from tf_actor.protocol.families.spec import MXFP4_GROUP
from tf_actor.workers.dummy.noise import Noise
from tf_actor.workers.formats.exl3 import TILE, Trellis
from tf_actor.workers.formats.quantised import Encoding, Quantised

# A sign, a mantissa and one of four exponents: from 2 to 30, and never E4M3's NaN.
_FP8_RANDOM_BITS, _FP8_RAISED_BITS, _FP8_SPREAD = 0b1001_1111, 0b0100_0000, 13.5
_FP4_SPREAD = 2.9
_EXPONENT_BIAS = 127
_SCALE_SPREAD = 0.25


def random_mxfp4(noise: Noise, name: str, outputs: int, inputs: int, spread: float) -> Quantised:
    """A group's scale is one of the two powers of two nearest to what is wanted."""
    mean, groups = _EXPONENT_BIAS + math.log2(spread / _FP4_SPREAD) + 0.5, inputs // MXFP4_GROUP
    exponents = noise.uniform(
        f"{name}.scale", outputs, groups, spread=_SCALE_SPREAD, mean=mean, dtype=torch.uint8
    )
    return Quantised(noise.octets(name, outputs, inputs // 2), exponents, MXFP4_GROUP, Encoding.MXFP4)


def random_fp8(noise: Noise, name: str, outputs: int, inputs: int, spread: float, group: int) -> Quantised:
    """In memory every output has scales of its own, however many share them on the disk."""
    mean, groups = spread / _FP8_SPREAD, -(-inputs // group)
    scales = noise.uniform(
        f"{name}.scale", outputs, groups, spread=_SCALE_SPREAD * mean, mean=mean, dtype=torch.float32
    )
    codes = noise.octets(name, outputs, inputs, keep=_FP8_RANDOM_BITS, raised=_FP8_RAISED_BITS)
    return Quantised(codes, scales, group, Encoding.FP8)


def random_trellis(noise: Noise, name: str, outputs: int, inputs: int, spread: float, bits: int) -> Trellis:
    """Any bits are a valid trellis, and the codebook's values have a size near 1."""
    tiles = noise.octets(name, inputs // TILE, outputs // TILE, TILE * TILE * bits // 8).view(torch.int16)
    return Trellis(
        tiles,
        noise.uniform(f"{name}.suh", inputs, spread=inputs**-0.5, dtype=torch.float16),
        noise.uniform(f"{name}.svh", outputs, spread=spread * inputs**0.5, dtype=torch.float16),
    )
