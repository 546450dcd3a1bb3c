"""Matrices whose values are small codes times a scale. Kernels multiply by them as they are."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import GROUP_UNIT


class Encoding(IntEnum):
    """Codes of four bits lie two to a byte, low nibble first."""

    INT8 = 1
    """Signed, with float32 scales."""
    FP8 = 2
    """E4M3, with float32 scales."""
    MXFP4 = 3
    """E2M1. A scale is a byte: an exponent with a bias of 127."""
    NVFP4 = 4
    """E2M1. A scale is a byte in E4M3, and each output has a factor too."""
    UINT4 = 5
    """Unsigned, less a zero point. Scales are floats of any width."""
    UINT8 = 6
    INT4 = 7
    """`UINT4` without zero points, and with bfloat16 scales for 32 inputs. A back end may round the activations."""


CODE_BITS = {
    **dict.fromkeys((Encoding.INT8, Encoding.FP8, Encoding.UINT8), 8),
    **dict.fromkeys((Encoding.MXFP4, Encoding.NVFP4, Encoding.UINT4, Encoding.INT4), 4),
}
_BY_OUTPUT = "codes", "scales", "zeros", "factors"


@dataclass(frozen=True)
class Quantised:
    codes: Tensor
    """Bytes, with a row for each output."""
    scales: Tensor
    """[outputs, groups]. No scale spans outputs, so ranks may divide them anywhere."""
    group: int
    """Consecutive inputs that share a scale: 16 in NVFP4, and otherwise 32 or a multiple of `GROUP_UNIT`."""
    encoding: Encoding
    zeros: Tensor | None = None
    """uint8 [outputs, groups]. Without them, an unsigned code's zero point is half of its range."""
    factors: Tensor | None = None
    """float32 [outputs]."""
    order: Tensor | None = None
    """int32 [matrices, inputs]: the input that each column of codes multiplies, if they are reordered."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.codes.shape
        return outputs, columns * 8 // CODE_BITS[self.encoding]

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be stacked in one weight."""
        return self.encoding, self.group, self.zeros is None, self.order is None

    @property
    def by_output(self) -> dict[str, Tensor]:
        """The fields that have a row for each output."""
        return {name: tensor for name in _BY_OUTPUT if (tensor := getattr(self, name)) is not None}

    def with_outputs(self, make: Callable[[str], Tensor]) -> "Quantised":
        """Replace each of those fields by what `make` gives for its name."""
        return replace(self, **{name: make(name) for name in self.by_output})  # type: ignore[arg-type]

    def __getitem__(self, outputs: slice) -> "Quantised":
        return self.with_outputs(lambda name: getattr(self, name)[outputs])

    def cut_inputs(self, inputs: range) -> "Quantised":
        if len(inputs) == self.shape[1]:
            return self
        if self.order is not None or (inputs.start % self.group and self.scales.shape[1] > 1):
            raise OperatorError(
                "A matrix's groups are reordered, or are not of a size that config.json declares."
            )
        bits, groups = (
            CODE_BITS[self.encoding],
            slice(inputs.start // self.group, -(-inputs.stop // self.group)),
        )
        return replace(
            self,
            codes=self.codes[:, inputs.start * bits // 8 : inputs.stop * bits // 8],
            scales=self.scales[:, groups],
            zeros=None if self.zeros is None else self.zeros[:, groups],
            group=min(self.group, one_group(len(inputs))),
        )


Matrix = Tensor | Quantised


def one_group(inputs: int) -> int:
    """The size of a group that spans all these inputs."""
    return inputs + -inputs % GROUP_UNIT


def join_outputs(matrices: Sequence[Matrix], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Matrix:
    """Apply a rearrangement of outputs to matrices of one kind, and so to codes and scales alike."""
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if not quantised:
        return join([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    assert len(quantised) == len(matrices)
    return quantised[0].with_outputs(lambda name: join([getattr(each, name) for each in quantised]))


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[0] % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


def pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % multiple))


def split_nibbles(octets: Tensor) -> Tensor:
    """Give each code of four bits a column of its own."""
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def pair_nibbles(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4
