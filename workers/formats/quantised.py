"""Matrices whose values are small codes times a scale. Kernels multiply by them as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

GROUP_UNIT = 64


class Encoding(IntEnum):
    INT8 = 1
    FP8 = 2
    """E4M3, a byte each."""
    MXFP4 = 3
    """E2M1, two to a byte, low nibble first. A scale is a byte: an exponent with a bias of 127."""


_CODES_PER_BYTE = {Encoding.INT8: 1, Encoding.FP8: 1, Encoding.MXFP4: 2}


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """Bytes, [outputs, inputs], or half as many columns for MXFP4."""
    scales: Tensor
    """[outputs, groups], in float32 but for MXFP4. No scale spans outputs, so ranks may divide them anywhere."""
    group: int
    """Consecutive inputs that share a scale: 32, or a multiple of `GROUP_UNIT`."""
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.codes.shape
        return outputs, columns * _CODES_PER_BYTE[self.encoding]

    def __getitem__(self, outputs: slice) -> "Quantised":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs])

    def cut_inputs(self, inputs: range) -> "Quantised":
        """These inputs must be whole groups, unless one group spans them all."""
        per_byte, group = _CODES_PER_BYTE[self.encoding], self.group
        codes = self.codes[:, inputs.start // per_byte : inputs.stop // per_byte]
        scales = self.scales[:, inputs.start // group : -(-inputs.stop // group)]
        return Quantised(codes, scales, min(group, -(-len(inputs) // GROUP_UNIT) * GROUP_UNIT), self.encoding)


Matrix = Tensor | Quantised


def join_outputs(matrices: Sequence[Matrix], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Matrix:
    """Apply a rearrangement of outputs to matrices of one kind, and so to codes and scales alike."""
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if not quantised:
        return join([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    assert len(quantised) == len(matrices)
    codes, scales = join([each.codes for each in quantised]), join([each.scales for each in quantised])
    return replace(quantised[0], codes=codes, scales=scales)


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[0] % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix
