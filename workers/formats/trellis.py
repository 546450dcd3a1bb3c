"""A matrix in EXL3, exllamav3's format: `y = R(R(x * input_scales) @ W) * output_scales`.

`R` is the orthonormal Hadamard transform of each block of 128 values. `W` is stored in tiles of 16 inputs by
16 outputs. A tile of `bits` bits a weight is a ring of `256 * bits` bits in 32-bit words, highest bit first.
Its weight number `t` is the codebook's value for the 16 bits that end at bit `(t + 1) * bits`, and belongs at

    t = 32 * (output % 8) + 8 * (input % 8 // 2) + 4 * (output // 8) + 2 * (input // 8) + input % 2
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

TILE = 16
MULTIPLIER = 0x83DCD12D
"""The `mul1` codebook multiplies a state by this, and adds up the product's four bytes."""
STEP, LOWEST = 1774 / 2**18, -1329 / 2**7 + 1024 * 1774 / 2**18
"""A weight is `LOWEST + STEP * sum`, rounded to float16. In float32, nothing is rounded before that."""


@dataclass(frozen=True)
class Trellis:
    """A matrix as it is stored."""

    tiles: Tensor
    """int16 [inputs / 16, outputs / 16, 16 * bits]."""
    input_scales: Tensor
    output_scales: Tensor

    def __getitem__(self, outputs: slice) -> "Trellis":
        """A matrix may be cut only between its blocks, here and below."""
        tiles = self.tiles[:, outputs.start // TILE : outputs.stop // TILE]
        return replace(self, tiles=tiles, output_scales=self.output_scales[outputs])

    def cut_inputs(self, inputs: range) -> "Trellis":
        tiles = self.tiles[inputs.start // TILE : inputs.stop // TILE]
        return replace(self, tiles=tiles, input_scales=self.input_scales[inputs.start : inputs.stop])


@dataclass(frozen=True)
class TrellisWeight:
    """A matrix for each expert of each part, on a device. Their bits may differ."""

    words: Tensor
    """int32."""
    layout: Tensor
    """int64 [matrices, 2]: the first word and the bits."""
    input_scales: Tensor
    """float16 [matrices, inputs]."""
    output_scales: Tensor
    most_bits: int

    @property
    def inputs(self) -> int:
        return self.input_scales.shape[1]

    @property
    def outputs(self) -> int:
        return self.output_scales.shape[1]

    def split(self, parts: int) -> list["TrellisWeight"]:
        by_matrix = (each.chunk(parts) for each in (self.layout, self.input_scales, self.output_scales))
        return [
            TrellisWeight(self.words, layout, inputs, outputs, self.most_bits)
            for layout, inputs, outputs in zip(*by_matrix, strict=True)
        ]


def pack_trellises(matrices: Sequence[Trellis], device: torch.device) -> TrellisWeight:
    """Copies one at a time, so that a layer's experts are never in memory twice."""
    *starts, end = accumulate((matrix.tiles.numel() // 2 for matrix in matrices), initial=0)
    words = torch.empty(end, dtype=torch.int32, device=device)
    for start, matrix in zip(starts, matrices, strict=True):
        words.view(torch.int16).narrow(0, 2 * start, matrix.tiles.numel()).view_as(matrix.tiles).copy_(
            matrix.tiles
        )
    layout = [(start, matrix.tiles.shape[2] // TILE) for start, matrix in zip(starts, matrices, strict=True)]
    return TrellisWeight(
        words,
        torch.tensor(layout).to(device),
        torch.stack([matrix.input_scales for matrix in matrices]).to(device),
        torch.stack([matrix.output_scales for matrix in matrices]).to(device),
        max(bits for _, bits in layout),
    )


def codebook() -> Tensor:
    """The float16 value of every state."""
    products = torch.arange(1 << 16) * MULTIPLIER
    sums = torch.stack([products >> shift & 255 for shift in range(0, 32, 8)]).sum(0)
    return (sums * STEP + LOWEST).half()
