"""FP8: E4M3 codes, with a scale for the matrix, for each output or for each block. MXFP8 is the last kind."""

from dataclasses import dataclass

import torch

from tf_actor.protocol.families.formats import MX_GROUP, Fp8
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles, checked
from tf_actor.workers.formats.plain import PlainFormat, random_scales
from tf_actor.workers.formats.quantised import Encoding, Quantised, one_group
from tf_actor.workers.noise import Noise

# A random code has a sign, a mantissa and one of four exponents: it is from 2 to 30, and never E4M3's NaN.
_RANDOM_BITS, _RAISED_BITS, _CODE_SPREAD = 0b1001_1111, 0b0100_0000, 13.5


@dataclass(frozen=True)
class Fp8Format(PlainFormat):
    """In memory every output has scales of its own, however many share them on the disk."""

    declared: Fp8

    def holds(self, files: TensorFiles, layer: str) -> bool:
        return files.dtype_of(f"{layer}.weight") == "F8_E4M3"

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        codes = files.read_checked(f"{layer}.weight", (outputs, inputs), (torch.float8_e4m3fn,))
        # Despite its name, the first is what codes are multiplied by too.
        stored = files.read(name := files.first_of(layer, "weight_scale_inv", "scale", "weight_scale"))
        stored = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
        stored = stored[:, 0, :, 0] if stored.dim() == 4 else stored  # as ModelOpt keeps blocks
        rows, group = self._block(stored.numel(), outputs, inputs)
        stored = stored.reshape(-1, 1) if stored.dim() < 2 else stored
        shape = -(-outputs // rows), -(-inputs // group)
        scales = checked(name, stored, shape, (*FLOATS, torch.float8_e8m0fnu)).float()
        scales = scales.repeat_interleave(rows, dim=0)[:outputs]
        return Quantised(codes.view(torch.uint8), scales, group, Encoding.FP8)

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        _, group = self.declared.block or (1, one_group(inputs))
        scales = random_scales(
            noise, layer, (outputs, -(-inputs // group)), spread / _CODE_SPREAD, torch.float32
        )
        codes = noise.octets(layer, outputs, inputs, keep=_RANDOM_BITS, raised=_RAISED_BITS)
        return Quantised(codes, scales, group, Encoding.FP8)

    def _block(self, scales: int, outputs: int, inputs: int) -> tuple[int, int]:
        """Return the outputs and inputs that share a scale. Their count tells, since a checkpoint may mix kinds."""
        rows, group = self.declared.block or (1, one_group(inputs))
        others = {outputs * -(-inputs // MX_GROUP): (1, MX_GROUP)}
        others |= {outputs: (1, one_group(inputs)), 1: (outputs, one_group(inputs))}
        is_declared = scales == -(-outputs // rows) * -(-inputs // group)
        return (rows, group) if is_declared else others.get(scales, (rows, group))
