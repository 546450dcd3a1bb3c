"""Matrices whose values are small codes times a scale. Kernels multiply by them as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

INT8_GROUP = 64
_ROWS_AT_ONCE = 1024  # so that a huge matrix is never all in float32


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """int8 [outputs, inputs]."""
    scales: Tensor
    """float32 [outputs, groups]. No scale spans outputs, so dividing them among ranks changes no value."""
    group: int
    """Consecutive inputs that share a scale."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape


Matrix = Tensor | Quantised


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
