"""What is known of each weight format without torch: its size, and where a matrix may be cut.

`workers/formats` has a record for each of these, which reads it and makes up random values.
"""

import math

from msgspec import Struct

HALF, FLOAT = 2, 4
"""These are the bytes of a 16-bit and of a 32-bit value."""

INT8_GROUP = 64
MXFP4_GROUP = 32
TRELLIS_BLOCK = 128
"""EXL3 rotates a matrix's inputs and outputs in blocks of this many, so ranks divide it only between them."""


class _Format(Struct, frozen=True, tag=True):
    @property
    def output_unit(self) -> int:
        """A matrix's outputs may be cut only at multiples of this."""
        return 1

    @property
    def input_unit(self) -> int:
        """Its inputs may be cut only at multiples of this, so that no scale or rotation spans a cut."""
        return 1


class Plain(_Format, frozen=True):
    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * HALF


class Int8(_Format, frozen=True):
    """`--quantization int8` makes this of a plain matrix."""

    @property
    def input_unit(self) -> int:
        return INT8_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + -(-inputs // INT8_GROUP) * FLOAT)


class Fp8(_Format, frozen=True):
    block: tuple[int, int] | None = None
    """These outputs and inputs share a scale. Otherwise a whole output does, or the whole matrix."""

    @property
    def input_unit(self) -> int:
        return self.block[1] if self.block else 32

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + (-(-inputs // self.block[1]) if self.block else 1) * FLOAT)


class Mxfp4(_Format, frozen=True):
    @property
    def input_unit(self) -> int:
        return MXFP4_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // MXFP4_GROUP)


class Exl3(_Format, frozen=True):
    bits: float
    """This mean serves plans and random weights. Each stored matrix states its own."""

    @property
    def output_unit(self) -> int:
        return TRELLIS_BLOCK

    input_unit = output_unit

    def nbytes(self, outputs: int, inputs: int) -> int:
        return round(outputs * inputs * self.bits / 8) + (outputs + inputs) * HALF


Format = Plain | Int8 | Fp8 | Mxfp4 | Exl3


class StoredFormats(Struct, frozen=True):
    """The formats that a config declares. A matrix's own tensors tell which of them it has."""

    layers: Format = Plain()
    routed_experts: Format = Plain()
    head: Format = Plain()

    @property
    def quantised(self) -> list[Format]:
        return [
            each for each in dict.fromkeys((self.layers, self.routed_experts, self.head)) if each != Plain()
        ]

    @property
    def output_unit(self) -> int:
        return math.lcm(*(each.output_unit for each in self.quantised))

    @property
    def input_unit(self) -> int:
        return math.lcm(*(each.input_unit for each in self.quantised))
