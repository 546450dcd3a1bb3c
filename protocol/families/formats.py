"""What is known of each weight format without torch: its size, and where a matrix may be cut.

A matrix may be cut only at multiples of its format's `output_unit` and `input_unit`, so that no scale or rotation
spans a cut. `workers/formats` has a record for each format, which reads it and makes up random values.
"""

from msgspec import Struct

HALF, FLOAT = 2, 4
"""These are the bytes of a 16-bit and of a 32-bit value."""

INT8_GROUP = 64
MXFP4_GROUP = 32
TRELLIS_BLOCK = 128
"""EXL3 rotates a matrix's inputs and outputs in blocks of this many, so ranks divide it only between them."""


class Plain(Struct, frozen=True, tag=True):
    output_unit = input_unit = 1

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * HALF


class Int8(Struct, frozen=True, tag=True):
    """`--quantization int8` makes this of a plain matrix."""

    output_unit, input_unit = 1, INT8_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + -(-inputs // INT8_GROUP) * FLOAT)


class Fp8(Struct, frozen=True, tag=True):
    block: tuple[int, int] | None = None
    """These outputs and inputs share a scale. Otherwise a whole output does, or the whole matrix."""
    output_unit = 1

    @property
    def input_unit(self) -> int:
        return self.block[1] if self.block else 32

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + (-(-inputs // self.block[1]) if self.block else 1) * FLOAT)


class Mxfp4(Struct, frozen=True, tag=True):
    output_unit, input_unit = 1, MXFP4_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // MXFP4_GROUP)


class Exl3(Struct, frozen=True, tag=True):
    bits: float
    """This mean serves plans and random weights. Each stored matrix states its own."""
    output_unit = input_unit = TRELLIS_BLOCK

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
        declared = dict.fromkeys((self.layers, self.routed_experts, self.head))
        return [format for format in declared if format != Plain()]
