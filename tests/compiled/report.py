"""What a model launches on a GPU, and what the compiler made of each kernel."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

WARP = 32


class Variant(Struct):
    """One compiled form of a kernel."""

    name: str
    constants: dict[str, int]
    registers: int
    shared_bytes: int
    spilled_bytes: int
    loop_spills: int
    """The instructions that read or write spilled registers, in the innermost loops that use the tensor cores."""
    loop_instructions: int
    """Of a thread, in one turn of those loops."""
    loop_products: int
    """The multiplications that the tensor cores do for a warp in that turn."""
    dots: list[str]
    input_runs: list[int]
    """How many neighbouring inputs a thread holds, which decides the inputs that one instruction sums."""
    warps_across: list[int]
    """How many warps share a row of a product's result, which decides the order of a sum along it."""
    has_atomics: bool
    dots_onto_loads: int
    """The products that Triton has made start from a loaded term, which the source adds after them."""
    overwritten_operands: list[str]
    """The instructions that write a register while the tensor cores may still be reading it."""

    @property
    def is_product(self):
        return self.name.startswith("multiply")

    @property
    def instructions_a_weight(self):
        """Each weight of a tile is multiplied by each of its rows."""
        return self.loop_instructions * WARP * self.constants["ROWS"] / self.loop_products


class Launch(Struct):
    variant: int
    programs: int
    rows: int
    """Of a product. They are pairs if it has experts."""
    parts: int
    weight_bytes: int
    """Of all its matrices."""
    activation_bytes: int


class Stage(Struct):
    """The embedding, a layer or the head."""

    launches: list[Launch] = []
    collectives: list[int] = []
    """The bytes that each brings from other ranks."""

    @property
    def count(self):
        return len(self.launches) + len(self.collectives)


class Report(Struct):
    variants: list[Variant]
    late: list[Variant]
    """Those that serving needed, although the warm-up had not compiled them."""
    decode: list[Stage]
    """Of one stream."""
    prefill: list[Stage]
    """Of the first chunk of a long prompt."""

    def named(self, name):
        return [variant for variant in self.variants if variant.name == name]


def compile_model(model, gpu):
    """In a process of its own, where Triton is not interpreting."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compiled.absent_gpu", model, gpu]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    return msgspec.json.decode(output, type=Report)
