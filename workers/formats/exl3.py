"""EXL3, as exllamav3 stores it. `trellis` describes the matrices."""

from dataclasses import dataclass

import torch

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import TRELLIS_BLOCK, Exl3
from tf_actor.workers.checkpoint_files import TensorFiles, checked
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.trellis import MULTIPLIER, TILE, Trellis
from tf_actor.workers.noise import Noise, seed_of

MOST_BITS = 8
_SHARES = 1 << 20


@dataclass(frozen=True)
class Exl3Format(PlainFormat):
    declared: Exl3

    def holds(self, files: TensorFiles, layer: str) -> bool:
        return f"{layer}.trellis" in files

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Trellis:
        """A matrix's bits are its own: they are told by its shape."""
        _check_sides(layer, outputs, inputs)
        if f"{layer}.bias" in files:
            raise OperatorError(f"{layer} has a bias, which is not supported in EXL3.")
        marker = files.read(f"{layer}.mul1").flatten().tolist() if f"{layer}.mul1" in files else []
        if [value % 2**32 for value in marker] != [MULTIPLIER]:
            raise OperatorError(f"{layer} does not use EXL3's mul1 codebook, the only one that is supported.")
        tiles = files.read(name := f"{layer}.trellis")
        checked(name, tiles, (inputs // TILE, outputs // TILE, *tiles.shape[-1:]), (torch.int16,))
        if (bits := tiles.numel() * 16 / (outputs * inputs)) not in range(1, MOST_BITS + 1):
            raise OperatorError(
                f"{name} has {bits:g} bits a weight. Whole numbers from 1 to 8 are supported."
            )
        input_scales = files.read_checked(f"{layer}.suh", (inputs,), (torch.float16,))
        return Trellis(tiles, input_scales, files.read_checked(f"{layer}.svh", (outputs,), (torch.float16,)))

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Trellis:
        """A matrix has whole bits, so each takes one of the two numbers beside the mean."""
        _check_sides(layer, outputs, inputs)
        bits = max(1, int(self.declared.bits + seed_of(layer) % _SHARES / _SHARES))
        return random_trellis(noise, layer, outputs, inputs, spread, bits)


def random_trellis(noise: Noise, name: str, outputs: int, inputs: int, spread: float, bits: int) -> Trellis:
    """Any bits are a valid trellis, and the codebook's values have a size near 1."""
    tiles = noise.octets(name, inputs // TILE, outputs // TILE, TILE * TILE * bits // 8).view(torch.int16)
    return Trellis(
        tiles,
        noise.uniform(f"{name}.suh", inputs, spread=inputs**-0.5, dtype=torch.float16),
        noise.uniform(f"{name}.svh", outputs, spread=spread * inputs**0.5, dtype=torch.float16),
    )


def _check_sides(layer: str, outputs: int, inputs: int) -> None:
    if outputs % TRELLIS_BLOCK or inputs % TRELLIS_BLOCK:
        raise OperatorError(f"{layer} is {outputs} by {inputs}, which EXL3 pads. That is not supported.")
