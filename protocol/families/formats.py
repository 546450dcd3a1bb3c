"""What is known of each weight format without torch: its size, and where a matrix may be cut.

A matrix may be cut only at multiples of its format's `output_unit` and `input_unit`, so that no scale or rotation
spans a cut. `workers/formats` has a record for each format, which reads it and makes up random values.
"""

import re
from functools import cache
from typing import Literal

from msgspec import Struct

from tf_actor.protocol.settings import Quantization

HALF, FLOAT = 2, 4
"""These are the bytes of a 16-bit and of a 32-bit value."""

INT8_GROUP, INT4_GROUP = 64, 32
MX_GROUP, NVFP4_GROUP = 32, 16
LEAST_GROUP, GROUP_UNIT = 32, 64
"""Where a checkpoint chooses how many inputs share a scale, the kernels take the first or a multiple of the second."""
TRELLIS_BLOCK = 128
"""EXL3 rotates a matrix's inputs and outputs in blocks of this many, so ranks divide it only between them."""

NESTED_ROOT = "model.language_model"
DECODER_ROOTS = NESTED_ROOT, "language_model.model", "model"
"""A decoder inside a larger model has the first name. Tools that save it by itself, and vLLM, use the others."""

_NEVER_CUT = 1 << 60
_HEADS = "lm_head", "head"

Packing = Literal["compressed-tensors", "awq", "gptq", "gptq_v2"]
Codebook = Literal["3inst", "mcg", "mul1"]


class Plain(Struct, frozen=True, tag=True):
    output_unit = input_unit = 1

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * HALF


class Int8(Struct, frozen=True, tag=True):
    """`--quantization int8` makes this of a plain matrix."""

    output_unit, input_unit = 1, INT8_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + -(-inputs // INT8_GROUP) * FLOAT)


class Int4(Struct, frozen=True, tag=True):
    """`--quantization int4` makes this of a plain matrix."""

    output_unit, input_unit = 1, INT4_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + -(-inputs // INT4_GROUP) * HALF + FLOAT)


class Grouped(Struct, frozen=True, tag=True):
    """A checkpoint's integers, with a scale and a zero point for each group of inputs."""

    packing: Packing
    bits: int
    group: int | None
    """Without one, all of an output's inputs are one group."""
    symmetric: bool = True
    reordered: bool = False
    """Whether a group's inputs may lie anywhere, so that no cut would miss the groups."""
    output_unit = 1

    @property
    def input_unit(self) -> int:
        return _NEVER_CUT if self.reordered else self.group or LEAST_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        groups = -(-inputs // (self.group or inputs))
        return outputs * (inputs * self.bits // 8 + groups * (HALF + (not self.symmetric)) + FLOAT)


class Fp8(Struct, frozen=True, tag=True):
    block: tuple[int, int] | None = None
    """These outputs and inputs share a scale. Otherwise a whole output does, or the whole matrix."""
    output_unit = 1

    @property
    def input_unit(self) -> int:
        return self.block[1] if self.block else LEAST_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + (-(-inputs // self.block[1]) if self.block else 1) * FLOAT)


class Mxfp4(Struct, frozen=True, tag=True):
    output_unit, input_unit = 1, MX_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // MX_GROUP)


class Nvfp4(Struct, frozen=True, tag=True):
    output_unit, input_unit = 1, NVFP4_GROUP

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // 2 + inputs // NVFP4_GROUP + FLOAT)


class Exl3(Struct, frozen=True, tag=True):
    """Its fields serve plans and random weights. Each stored matrix states its own."""

    bits: float
    codebook: Codebook = "mul1"
    output_unit = input_unit = TRELLIS_BLOCK

    def nbytes(self, outputs: int, inputs: int) -> int:
        outputs, inputs = whole_blocks(outputs), whole_blocks(inputs)
        return round(outputs * inputs * self.bits / 8) + (outputs + inputs) * HALF


def is_group_size(inputs: int) -> bool:
    return inputs == LEAST_GROUP or (inputs > 0 and inputs % GROUP_UNIT == 0)


def whole_blocks(count: int) -> int:
    """EXL3 pads each side of a matrix to this."""
    return count + -count % TRELLIS_BLOCK


Format = Plain | Int8 | Int4 | Grouped | Fp8 | Mxfp4 | Nvfp4 | Exl3

MXFP8 = Fp8((1, MX_GROUP))
ROUNDED: dict[Quantization | None, Format] = {None: Plain(), "int8": Int8(), "int4": Int4()}
"""`--quantization` turns a plain matrix into these."""


def rounded_head(
    quantization: Quantization | None, vocabulary: int, own: range
) -> list[tuple[range, Format]]:
    """Say what becomes of these outputs of a plain head.

    Tokenizers number the commonest tokens first. With those in int8, int4's head loses far less.
    """
    border = min(max(vocabulary // 8 * (quantization == "int4"), own.start), own.stop)
    pieces = (range(own.start, border), Int8()), (range(border, own.stop), ROUNDED[quantization])
    return [(outputs, format) for outputs, format in pieces if outputs]


class Rule(Struct, frozen=True):
    """The layers in whose names this regular expression is found have this format."""

    pattern: str
    format: Format


class StoredFormats(Struct, frozen=True):
    """The formats that a config declares. They serve plans and random weights: a stored matrix tells its own."""

    layers: Format = Plain()
    routed_experts: Format = Plain()
    head: Format = Plain()
    rules: tuple[Rule, ...] = ()
    """The first that matches a layer overrides the three above."""

    @property
    def quantised(self) -> list[Format]:
        declared = self.layers, self.routed_experts, self.head, *(rule.format for rule in self.rules)
        return [format for format in dict.fromkeys(declared) if format != Plain()]

    def of(self, layer: str) -> Format:
        usual = self.head if layer in _HEADS else self.routed_experts if ".experts." in layer else self.layers
        own = layer.removeprefix(NESTED_ROOT)
        names = [layer] if own == layer else [root + own for root in DECODER_ROOTS]
        matching = (rule for rule in self.rules if any(map(_compiled(rule.pattern).search, names)))
        return next((rule.format for rule in matching), usual)


_compiled = cache(re.compile)  # a config may have more patterns than `re` itself remembers
