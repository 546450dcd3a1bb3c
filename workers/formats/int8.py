"""Our own int8. No checkpoint holds it: `--quantization` rounds a plain matrix once it has been cut."""

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import INT8_GROUP
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.quantised import Encoding, Quantised
from tf_actor.workers.noise import Noise

_ROWS_AT_ONCE = 1024  # so that a huge matrix is never all in float32


class Int8Format(PlainFormat):
    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> Quantised:
        return to_int8(noise.uniform(f"{layer}.weight", outputs, inputs, spread=spread))


def to_int8(matrix: Tensor) -> Quantised:
    """Round to the nearest of 255 even steps between a group's largest magnitude and its negative."""
    outputs, inputs = matrix.shape
    groups = -(-inputs // INT8_GROUP)
    codes = matrix.new_empty(outputs, inputs, dtype=torch.int8)
    scales = matrix.new_empty(outputs, groups).float()
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values = torch.nn.functional.pad(matrix[rows].float(), (0, -inputs % INT8_GROUP))
        values = values.view(-1, groups, INT8_GROUP)
        scale = (values.abs().amax(dim=2) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        codes[rows], scales[rows] = (values / scale[..., None]).round().flatten(1)[:, :inputs], scale
    return Quantised(codes, scales, INT8_GROUP, Encoding.INT8)
