"""A matrix in EXL3, exllamav3's format: `y = R(R(x * input_scales) @ W) * output_scales`.

`R` is the orthonormal Hadamard transform of each block of 128 values. `W` is stored in tiles of 16 inputs by
16 outputs. A tile of `bits` bits a weight is a ring of `256 * bits` bits in 32-bit words, highest bit first.
Its weight number `t` is the codebook's value for the 16 bits that end at bit `(t + 1) * bits`, and belongs at

    t = 32 * (output % 8) + 8 * (input % 8 // 2) + 4 * (output // 8) + 2 * (input // 8) + input % 2
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import TRELLIS_BLOCK, Codebook, whole_blocks

TILE = 16
HASHES: dict[Codebook, tuple[int, int]] = {
    "3inst": (89_226_354, 64_248_484),
    "mcg": (0xCBAC1FED, 0),
    "mul1": (0x83DCD12D, 0),
}
"""Each codebook multiplies a state by the first, and adds the second."""
KEPT_BITS, FLIPPED_BITS = 0x8FFF_8FFF, 0x3B60_3B60
"""The first two make a pair of float16 values of that hash with these, and add them."""
STEP, LOWEST = 1774 / 2**18, -1329 / 2**7 + 1024 * 1774 / 2**18
"""`mul1` sums the hash's four bytes. Its weight is `LOWEST + STEP * sum`, rounded once, to float16."""


@dataclass(frozen=True)
class Trellis:
    """A matrix as it is stored."""

    tiles: Tensor
    """int16 [inputs / 16, outputs / 16, 16 * bits]."""
    input_scales: Tensor
    output_scales: Tensor
    codebook: Codebook
    shape: tuple[int, int]
    """The outputs and inputs that count. The others only fill up whole blocks."""
    skipped: int = 0
    """So many outputs lie before those that count."""

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be stacked in one weight."""
        return self.codebook, self.skipped

    def __getitem__(self, outputs: slice) -> "Trellis":
        """Any output needs all of its block."""
        start, stop = self.skipped + outputs.start, self.skipped + outputs.stop
        first, end = start - start % TRELLIS_BLOCK, whole_blocks(stop)
        tiles, scales = self.tiles[:, first // TILE : end // TILE], self.output_scales[first:end]
        shape = stop - start, self.shape[1]
        return replace(self, tiles=tiles, output_scales=scales, shape=shape, skipped=start - first)

    def cut_inputs(self, inputs: range) -> "Trellis":
        """They must start at a block."""
        first, end = inputs.start, whole_blocks(inputs.stop)
        tiles, scales = self.tiles[first // TILE : end // TILE], self.input_scales[first:end]
        return replace(self, tiles=tiles, input_scales=scales, shape=(self.shape[0], len(inputs)))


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
    codebook: Codebook
    outputs: int
    inputs: int
    skipped: int
    bias: Tensor | None
    """float32, shaped like `output_scales`."""

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.output_scales.shape[1], self.input_scales.shape[1]

    def split(self, parts: int) -> list["TrellisWeight"]:
        by_matrix = (each.chunk(parts) for each in (self.layout, self.input_scales, self.output_scales))
        biases = [None] * parts if self.bias is None else self.bias.chunk(parts)
        return [
            replace(self, layout=layout, input_scales=inputs, output_scales=outputs, bias=bias)
            for layout, inputs, outputs, bias in zip(*by_matrix, biases, strict=True)
        ]


def pack_trellises(
    matrices: Sequence[Trellis], device: torch.device, biases: Sequence[Tensor] = ()
) -> TrellisWeight:
    """Copies one at a time, so that a layer's experts are never in memory twice."""
    *starts, end = accumulate((matrix.tiles.numel() // 2 for matrix in matrices), initial=0)
    words = torch.empty(end, dtype=torch.int32, device=device)
    for start, matrix in zip(starts, matrices, strict=True):
        words.view(torch.int16).narrow(0, 2 * start, matrix.tiles.numel()).view_as(matrix.tiles).copy_(
            matrix.tiles
        )
    layout = [(start, matrix.tiles.shape[2] // TILE) for start, matrix in zip(starts, matrices, strict=True)]
    first, bias = matrices[0], None
    if biases:
        padding = first.skipped, len(first.output_scales) - first.skipped - first.shape[0]
        bias = torch.nn.functional.pad(torch.stack([*biases]), padding).to(device, torch.float32)
    return TrellisWeight(
        words,
        torch.tensor(layout).to(device),
        torch.stack([matrix.input_scales for matrix in matrices]).to(device),
        torch.stack([matrix.output_scales for matrix in matrices]).to(device),
        max(bits for _, bits in layout),
        first.codebook,
        *first.shape,
        first.skipped,
        bias,
    )


@cache
def values_of(codebook: Codebook) -> Tensor:
    """The float16 value of every state."""
    multiplier, increment = HASHES[codebook]
    hashes = torch.arange(1 << 16) * multiplier + increment
    if codebook == "mul1":
        sums = torch.stack([hashes >> shift & 255 for shift in range(0, 32, 8)]).sum(0)
        return (sums * STEP + LOWEST).half()
    pairs = (hashes & KEPT_BITS ^ FLIPPED_BITS).int().view(torch.float16)
    return pairs[::2] + pairs[1::2]
