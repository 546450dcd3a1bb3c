"""Our own int8 and int4. No checkpoint holds them: `--quantization` rounds a plain matrix once it has been cut."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import INT4_GROUP, INT8_GROUP, Format, Int4, Int8
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.quantised import (
    Encoding,
    Matrix,
    Quantised,
    join_outputs,
    pad_columns,
    pair_nibbles,
)
from tf_actor.workers.noise import Noise

_PEAK_CODES = -8.0, -7.5, -8.5, -7.0, -9.0
"""int4 tries to put a group's largest value at each of these. Q4_0 always takes the first."""
_VALUES_AT_ONCE, _VALUES_AT_ONCE_ON_CPU = 1 << 25, 1 << 18
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class RoundedFormat(PlainFormat):
    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Matrix:
        plain = noise.uniform(f"{layer}.weight", outputs, inputs, spread=spread)
        return rounded(plain, self.declared, plain.device)


def rounded(matrix: Tensor, format: Format, device: torch.device) -> Matrix:
    """It goes a few rows at a time, so that a huge matrix is never all in float32, and a CPU works in its cache."""
    if (rounding := _ROUNDINGS.get(format)) is None:
        return matrix
    rows = max(1, (_VALUES_AT_ONCE_ON_CPU if device.type == "cpu" else _VALUES_AT_ONCE) // matrix.shape[1])
    pieces = (matrix[first : first + rows] for first in range(0, len(matrix), rows))
    return join_outputs([rounding(piece.to(device)) for piece in pieces])


def to_int8(matrix: Tensor) -> Quantised:
    """Round to the nearest of 255 even steps between a group's largest magnitude and its negative."""
    values = _in_groups(matrix, INT8_GROUP)
    scales = (values.abs().amax(dim=2) / 127).clamp(min=_TINY)
    codes = (values / scales[..., None]).round().flatten(1)[:, : matrix.shape[1]]
    return Quantised(codes.to(torch.int8), scales, INT8_GROUP, Encoding.INT8)


def to_int4(matrix: Tensor) -> Quantised:
    """Round to codes from -8 to 7, with the scale that errs least. An error counts more in a larger weight."""
    values = _in_groups(matrix, INT4_GROUP).permute(2, 0, 1).contiguous()
    highest, lowest = values.amax(dim=0), values.amin(dim=0)
    peaks = torch.where(highest > -lowest, highest, lowest)
    shares = values / peaks.where(peaks != 0, 1)
    importance, fits, steps = shares.abs(), torch.zeros_like(peaks), torch.zeros_like(peaks)
    for peak_code in _PEAK_CODES:
        codes = (shares * peak_code).round_().clamp_(-8, 7)
        weighted = importance * codes
        overlap, size = _sum_in_pairs(weighted * shares), _sum_in_pairs(weighted * codes).clamp(min=_TINY)
        fit = overlap * overlap / size
        is_better = fit > fits
        fits, steps = fit.where(is_better, fits), (overlap / size).where(is_better, steps)
    scales = (steps * peaks).bfloat16()
    codes = (values / scales.float().where(scales != 0, 1)).round_().clamp_(-8, 7).add_(8).byte()
    paired = pair_nibbles(codes.permute(1, 2, 0).flatten(1))
    return Quantised(paired[:, : -(-matrix.shape[1] // 2)], scales, INT4_GROUP, Encoding.INT4)


def _in_groups(matrix: Tensor, group: int) -> Tensor:
    return pad_columns(matrix.float(), group).view(len(matrix), -1, group)


def _sum_in_pairs(terms: Tensor) -> Tensor:
    """Sum along the first axis. torch's own order depends on the shape, and so would on `--tp`."""
    while len(terms) > 1:
        terms = terms[: len(terms) // 2] + terms[len(terms) // 2 :]
    return terms[0]


_ROUNDINGS: dict[Format, Callable[[Tensor], Quantised]] = {Int8(): to_int8, Int4(): to_int4}
