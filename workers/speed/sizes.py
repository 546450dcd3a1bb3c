"""What is timed: one rank's matrices in the shipped recipes and in a dense 8B model, or tiny stand-ins."""

from dataclasses import dataclass, replace
from typing import Literal

from tf_actor.workers.kernels.interface import Heads


@dataclass(frozen=True)
class Product:
    format: Literal["bf16", "int8", "int4", "AWQ", "GPTQ8", "FP8", "MXFP4", "NVFP4", "EXL3"]
    inputs: int
    outputs: int
    experts: int = 1
    chosen: int = 1

    def __str__(self) -> str:
        routing = f", {self.chosen} of {self.experts} experts" if self.experts > 1 else ""
        return f"{self.format} {self.inputs} to {self.outputs}{routing}"


@dataclass(frozen=True)
class Sizes:
    products: tuple[Product, ...]
    rows: tuple[int, ...]
    heads: Heads
    attention: tuple[tuple[int, int], ...]
    """Rows, and the keys that the last of them sees."""


REAL = Sizes(
    products=(
        Product("bf16", 4096, 6144),
        Product("bf16", 4096, 4096),
        Product("bf16", 4096, 28_672),
        Product("bf16", 14_336, 4096),
        Product("int8", 4096, 28_672),
        *(Product(format, 4096, 28_672) for format in ("int4", "AWQ", "GPTQ8", "FP8", "NVFP4")),
        Product("AWQ", 2048, 1536, experts=128, chosen=8),
        Product("NVFP4", 2048, 1536, experts=128, chosen=8),
        Product("bf16", 2048, 1536, experts=128, chosen=8),
        Product("MXFP4", 2880, 2880, experts=128, chosen=4),
        Product("EXL3", 1280, 16_384),
        Product("EXL3", 5120, 1152, experts=384, chosen=6),
        Product("EXL3", 2304, 2560, experts=384, chosen=6),
    ),
    rows=(1, 16, 256, 2048),
    heads=Heads(32, 8, 128),
    attention=((1, 2048), (1, 131_072), (128, 131_072), (2048, 2048), (2048, 131_072)),
)

TINY = Sizes(
    products=tuple(
        dict.fromkeys(
            replace(each, inputs=128, outputs=128, experts=min(each.experts, 3), chosen=min(each.chosen, 2))
            for each in REAL.products
        )
    ),
    rows=(1, 3),
    heads=Heads(2, 1, 16),
    attention=((1, 40), (8, 40), (8, 8)),
)
"""These are for Triton's interpreter, where a timing shows only that the code runs."""
