"""Matrices whose values are small codes times a scale. Kernels multiply by them as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import INT8_GROUP

GROUP_UNIT = 64
_ROWS_AT_ONCE = 1024  # so that a huge matrix is never all in float32


class Encoding(IntEnum):
    INT8 = 1
    FP8 = 2
    """E4M3, a byte each."""
    MXFP4 = 3
    """E2M1, two to a byte, low nibble first. A scale is a byte: an exponent with a bias of 127."""


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """Bytes, [outputs, inputs], or half as many columns for MXFP4."""
    scales: Tensor
    """[outputs, groups], in float32 but for MXFP4. No scale spans outputs, so ranks may divide them anywhere."""
    group: int
    """Consecutive inputs that share a scale: 32, or a multiple of `GROUP_UNIT`."""
    encoding: Encoding = Encoding.INT8

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.codes.shape
        return outputs, columns * (2 if self.encoding == Encoding.MXFP4 else 1)

    def __getitem__(self, outputs: slice) -> "Quantised":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs])


Matrix = Tensor | Quantised


def join_outputs(matrices: Sequence[Matrix], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Matrix:
    """Apply a rearrangement of outputs to matrices of one kind, and so to codes and scales alike."""
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if not quantised:
        return join([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    assert len(quantised) == len(matrices)
    codes, scales = join([each.codes for each in quantised]), join([each.scales for each in quantised])
    return replace(quantised[0], codes=codes, scales=scales)


def cut_inputs(matrix: Matrix, inputs: range) -> Matrix:
    """These inputs must be whole groups, unless one group spans them all."""
    if isinstance(matrix, Tensor):
        return matrix[:, inputs.start : inputs.stop]
    per_byte, group = matrix.shape[1] // matrix.codes.shape[1], matrix.group
    codes = matrix.codes[:, inputs.start // per_byte : inputs.stop // per_byte]
    scales = matrix.scales[:, inputs.start // group : -(-inputs.stop // group)]
    return replace(
        matrix, codes=codes, scales=scales, group=min(group, -(-len(inputs) // GROUP_UNIT) * GROUP_UNIT)
    )


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[0] % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


def to_int8(matrix: Tensor) -> Quantised:
    """Round to the nearest of 255 even steps between a group's largest magnitude and its negative."""
    outputs, inputs = matrix.shape
    groups = -(-inputs // INT8_GROUP)
    codes, scales = (
        matrix.new_empty(outputs, inputs, dtype=torch.int8),
        matrix.new_empty(outputs, groups).float(),
    )
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values = torch.nn.functional.pad(matrix[rows].float(), (0, -inputs % INT8_GROUP))
        values = values.view(-1, groups, INT8_GROUP)
        scale = (values.abs().amax(dim=2) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        codes[rows], scales[rows] = (values / scale[..., None]).round().flatten(1)[:, :inputs], scale
    return Quantised(codes, scales, INT8_GROUP)
