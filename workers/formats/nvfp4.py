"""NVFP4: E2M1 codes, with an E4M3 scale for every 16 inputs and one float for the matrix."""

import torch

from tf_actor.protocol.families.formats import NVFP4_GROUP
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles, checked
from tf_actor.workers.formats.mxfp4 import CODE_SPREAD, read_codes
from tf_actor.workers.formats.plain import PlainFormat, random_scales
from tf_actor.workers.formats.quantised import Encoding, Quantised
from tf_actor.workers.noise import Noise

_MULTIPLIER, _DIVISOR = "weight_scale_2", "weight_global_scale"
# A random scale is from 2 to 7.5.
_RANDOM_BITS, _RAISED_BITS, _SCALE_SIZE = 0b0000_1111, 0b0100_0000, 4.6


class Nvfp4Format(PlainFormat):
    def holds(self, files: TensorFiles, layer: str) -> bool:
        return files.first_of(layer, _MULTIPLIER, _DIVISOR) in files

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        """ModelOpt multiplies by the matrix's float, and compressed-tensors divides by it."""
        shape = outputs, -(-inputs // NVFP4_GROUP)
        scales = files.read_checked(f"{layer}.weight_scale", shape, (torch.float8_e4m3fn,)).view(torch.uint8)
        name = files.first_of(layer, _MULTIPLIER, _DIVISOR)
        stored = checked(name, files.read(name).flatten(), (1,), FLOATS).float()
        factors = (stored if name.endswith(_MULTIPLIER) else 1 / stored).expand(outputs)
        codes = read_codes(files, layer, outputs, inputs)
        return Quantised(codes, scales, NVFP4_GROUP, Encoding.NVFP4, factors=factors)

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        shape = outputs, -(-inputs // NVFP4_GROUP)
        scales = noise.octets(f"{layer}.scales", *shape, keep=_RANDOM_BITS, raised=_RAISED_BITS)
        factors = random_scales(noise, layer, (outputs,), spread / CODE_SPREAD / _SCALE_SIZE, torch.float32)
        codes = noise.octets(layer, outputs, inputs // 2)
        return Quantised(codes, scales, NVFP4_GROUP, Encoding.NVFP4, factors=factors)
