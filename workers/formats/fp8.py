"""FP8: E4M3 codes, with a scale for the matrix, for each output or for each block."""

from dataclasses import dataclass

import torch

from tf_actor.protocol.families.formats import Fp8
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles, checked
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.quantised import GROUP_UNIT, Encoding, Quantised
from tf_actor.workers.noise import Noise

# A random code has a sign, a mantissa and one of four exponents: it is from 2 to 30, and never E4M3's NaN.
_RANDOM_BITS, _RAISED_BITS, _CODE_SPREAD = 0b1001_1111, 0b0100_0000, 13.5
_SCALE_SPREAD = 0.25


@dataclass(frozen=True)
class Fp8Format(PlainFormat):
    """In memory every output has scales of its own, however many share them on the disk."""

    declared: Fp8

    def holds(self, files: TensorFiles, layer: str) -> bool:
        return files.dtype_of(f"{layer}.weight") == "F8_E4M3"

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Quantised:
        codes = files.read_checked(f"{layer}.weight", (outputs, inputs), (torch.float8_e4m3fn,))
        # Despite its name, the first is what codes are multiplied by too.
        names = [f"{layer}.{name}" for name in ("weight_scale_inv", "scale", "weight_scale")]
        stored = files.read(name := next((name for name in names if name in files), names[-1]))
        rows, group = self._block(outputs if stored.numel() == 1 else 1, inputs)
        stored = stored.reshape(-1, 1) if stored.dim() < 2 else stored
        shape = -(-outputs // rows), -(-inputs // group)
        scales = checked(name, stored, shape, (*FLOATS, torch.float8_e8m0fnu)).float()
        scales = scales.repeat_interleave(rows, dim=0)[:outputs]
        return Quantised(codes.view(torch.uint8), scales, group, Encoding.FP8)

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        mean, (_, group) = spread / _CODE_SPREAD, self._block(1, inputs)
        shape = outputs, -(-inputs // group)
        scales = noise.uniform(
            f"{layer}.scale", *shape, spread=_SCALE_SPREAD * mean, mean=mean, dtype=torch.float32
        )
        codes = noise.octets(layer, outputs, inputs, keep=_RANDOM_BITS, raised=_RAISED_BITS)
        return Quantised(codes, scales, group, Encoding.FP8)

    def _block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Return the outputs and inputs that share a scale: the declared block, or else all of these."""
        return self.declared.block or (outputs, -(-inputs // GROUP_UNIT) * GROUP_UNIT)
