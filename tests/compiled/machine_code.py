"""What a compiled kernel costs, read from its machine code by the tools that come with Triton."""

import re
import subprocess
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

from tests.compiled.hazards import BRANCH, overwritten_operands
from tests.compiled.report import Variant

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([^;]+);", re.MULTILINE)
_WARP_GROUP = 4


def describe_variant(kernel, arguments):
    listing, ptx = disassemble(kernel), kernel.asm["ptx"]
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    code = {int(address, 16): text for address, text in _INSTRUCTION.findall(listing)}
    inner = _inner_loops(code)
    return Variant(
        name=kernel.name,
        constants={
            name: int(value) for name, value in arguments.items() if name.isupper() and value is not None
        },
        registers=registers,
        shared_bytes=kernel.metadata.shared,
        spilled_bytes=stack,
        loop_spills=sum(text.startswith(("LDL", "STL")) for text in inner),
        loop_instructions=len(inner),
        loop_products=sum(map(_products, inner)),
        dots=sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S+", ptx))),
        input_runs=sorted(set(map(int, re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])))),
        warps_across=sorted(
            set(map(int, re.findall(r"nvidia_mma<.*warpsPerCTA = \[\d+, (\d+)", kernel.asm["ttgir"])))
        ),
        has_atomics=bool(re.search(r"\b(atom|red)\.", ptx)),
        dots_onto_loads=_dots_onto_loads(kernel.asm["ttir"]),
        overwritten_operands=overwritten_operands(code) if "wgmma" in ptx else [],
    )


def _dots_onto_loads(ttir):
    loaded = set(re.findall(r"(%\w+) = (?:tt\.load|tt\.broadcast|tt\.trans|arith\.extf) ", ttir))
    return sum(start in loaded for start in re.findall(r"tt\.dot %[\w#]+, %[\w#]+, (%\w+)", ttir))


def disassemble(kernel):
    """This takes longer than compiling, so the listing is kept beside the kernel in Triton's cache."""
    cache, name = get_cache_manager(kernel.hash), f"{kernel.name}.listing"
    if kept := cache.get_file(name):
        return Path(kept).read_text()
    command = [
        triton.knobs.nvidia.cuobjdump.path,
        "-res-usage",
        "-sass",
        cache.get_file(f"{kernel.name}.cubin"),
    ]
    listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    cache.put(listing, name, binary=False)
    return listing


def _inner_loops(code):
    """The instructions of the innermost loops that use the tensor cores. A loop ends with a branch backwards."""
    branches = [(at, int(found[1], 16)) for at, text in code.items() if (found := BRANCH.match(text))]
    products = [address for address, text in code.items() if _products(text)]
    loops = {
        range(target, at + 1) for at, target in branches if any(target <= each <= at for each in products)
    }
    inner = [
        loop for loop in loops if not any(each[0] in loop and each[-1] in loop for each in loops - {loop})
    ]
    if products and not inner:  # the assembler has unrolled a short one
        inner = [range(products[0], products[-1] + 1)]
    return [text for address, text in code.items() if any(address in loop for loop in inner)]


def _products(instruction):
    """The multiplications that it does for each warp."""
    if instruction.startswith("HMMA.16816"):
        return 16 * 8 * 16
    found = re.match(r"HGMMA\.64x(\d+)x16", instruction)
    return 64 * int(found[1]) * 16 // _WARP_GROUP if found else 0
