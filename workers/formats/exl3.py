"""EXL3, as exllamav3 stores it. `trellis` describes the matrices."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import Codebook, Exl3, whole_blocks
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles, checked
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.trellis import HASHES, TILE, Trellis
from tf_actor.workers.noise import Noise, seed_of

_MOST_BITS = 8
_SHARES = 1 << 20


@dataclass(frozen=True)
class Exl3Format(PlainFormat):
    declared: Exl3

    def holds(self, files: TensorFiles, layer: str) -> bool:
        return f"{layer}.trellis" in files

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> Trellis:
        """A matrix's bits are its own: they are told by its shape."""
        wide, deep = whole_blocks(outputs), whole_blocks(inputs)
        tiles = files.read(name := f"{layer}.trellis")
        checked(name, tiles, (deep // TILE, wide // TILE, *tiles.shape[-1:]), (torch.int16,))
        if (bits := tiles.numel() * 16 / (wide * deep)) not in range(1, _MOST_BITS + 1):
            raise OperatorError(
                f"{name} has {bits:g} bits a weight. Whole numbers from 1 to 8 are supported."
            )
        input_scales = files.read_checked(f"{layer}.suh", (deep,), (torch.float16,))
        output_scales = files.read_checked(f"{layer}.svh", (wide,), (torch.float16,))
        return Trellis(tiles, input_scales, output_scales, self._codebook_of(files, layer), (outputs, inputs))

    def _codebook_of(self, files: TensorFiles, layer: str) -> Codebook:
        """A tensor with its name and its multiplier marks any but `3inst`."""
        codebook = next((name for name in HASHES if f"{layer}.{name}" in files), self.declared.codebook)
        marks = files.read(name).flatten().tolist() if (name := f"{layer}.{codebook}") in files else []
        if codebook != "3inst" and [mark % 2**32 for mark in marks] != [HASHES[codebook][0]]:
            raise OperatorError(
                f"{layer} does not use EXL3's {codebook} codebook: {name} lacks its multiplier."
            )
        return codebook

    def read_bias(self, files: TensorFiles, layer: str, outputs: int) -> Tensor:
        return files.read_checked(f"{layer}.bias", (whole_blocks(outputs),), FLOATS)[:outputs]

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Trellis:
        """A matrix has whole bits, so each takes one of the two numbers beside the mean."""
        bits = min(max(1, int(self.declared.bits + seed_of(layer) % _SHARES / _SHARES)), _MOST_BITS)
        return random_trellis(noise, layer, (outputs, inputs), spread, replace(self.declared, bits=bits))


def read_unquantised(files: TensorFiles, layer: str, outputs: int, inputs: int) -> Tensor:
    """exllamav3 may pad even a matrix that it leaves in 16 bits."""
    matrix = files.read(name := f"{layer}.weight")
    is_padded = matrix.shape == (whole_blocks(outputs), whole_blocks(inputs))
    return checked(name, matrix[:outputs, :inputs] if is_padded else matrix, (outputs, inputs), FLOATS)


def random_trellis(noise: Noise, name: str, shape: tuple[int, int], spread: float, format: Exl3) -> Trellis:
    """Any bits are a valid trellis, and the codebook's values have a size near 1."""
    outputs, inputs = map(whole_blocks, shape)
    tiles = noise.octets(name, inputs // TILE, outputs // TILE, TILE * TILE * int(format.bits) // 8)
    return Trellis(
        tiles.view(torch.int16),
        noise.uniform(f"{name}.suh", inputs, spread=inputs**-0.5, dtype=torch.float16),
        noise.uniform(f"{name}.svh", outputs, spread=spread * inputs**0.5, dtype=torch.float16),
        format.codebook,
        shape,
    )
