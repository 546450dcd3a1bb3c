"""Compile what a worker would launch, for a GPU that is not there, and print what came out as JSON.

The real runner drives the real back end over tensors without memory. It needs a process of its own,
where Triton is not interpreting.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tf_actor.protocol.model import ModelSpec
from tf_actor.protocol.to_worker import Load, Rows, Task
from tf_actor.workers import runner
from tf_actor.workers.kernels.cuda.backend import CudaKernels
from tf_actor.workers.kernels.cuda.executors import Interpreter
from tf_actor.workers.peers import Peers

# Vocabulary, hidden, intermediate, query heads, key heads, head width, biased attention, ranks.
# The last three have families of their own to come. Here their sizes pass through the dense kernels.
SHAPES = {
    "SmolLM2-360M": (49_152, 960, 2560, 15, 5, 64, False, 1),
    "Llama-3.3-70B": (128_256, 8192, 28_672, 64, 8, 128, False, 4),
    "gpt-oss-120b": (201_088, 2880, 2880, 64, 8, 64, True, 2),
    "DeepSeek-V4.1-Flash": (129_280, 5120, 2304, 64, 1, 512, False, 2),
}
INT8 = "SmolLM2-360M in int8"
SHAPES[INT8] = [*SHAPES["SmolLM2-360M"]]
PROCESSORS = {90: 132, 120: 188, 121: 48}
SLOTS, MAX_ROWS, CONTEXT = 48, 2048, 131_072


class AbsentGpu(Interpreter):
    device, dtype, compiles = torch.device("meta"), torch.bfloat16, True

    def download(self, source):
        return torch.zeros(source.shape, dtype=source.dtype)


class AbsentPeers(Peers):
    def gather_columns(self, matrix, shares):
        pass


class AbsentCheckpoint:
    def __init__(self, *_):
        pass

    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def make_runner(capability, shape):
    quantization = "int8" if shape is SHAPES[INT8] else None
    vocabulary, hidden, intermediate, queries, keys, width, biased, ranks = shape
    spec = ModelSpec(
        "llama", vocabulary, CONTEXT, 2, hidden, intermediate, queries, keys, width, 1e-5, 1e4, biased, False
    )
    load = Load(
        "", spec, CONTEXT, SLOTS, MAX_ROWS, 4 * MAX_ROWS, threads=0, draft_rows=32, quantization=quantization
    )
    with (
        mock.patch.object(runner, "Checkpoint", AbsentCheckpoint),
        mock.patch.object(runner.Builder, "rotary") as rotary,
    ):
        rotary.return_value = torch.empty(CONTEXT, width, device="meta")
        return runner.Runner(
            CudaKernels(AbsentGpu(PROCESSORS[capability])), load, peers=AbsentPeers(ranks - 1, ranks)
        )


def serve_all_sorts(worker):
    for rows in (1, 2, 15, 16, 17, 32, 33, 63, 64, 65, 128, 1000, MAX_ROWS):
        for start in (0, 1, 100_000):
            worker.run(Task(0, 0, 1, [Rows(0, start, rows, True)]))
            worker.run(Task(0, 1, 2, [Rows(0, start, rows, True)]))
    for streams in range(1, SLOTS + 1):
        worker.run(Task(0, 0, 2, [Rows(slot, 7 * slot, 1, True) for slot in range(streams)]))
        worker.run(Task(0, 0, 2, [Rows.of_round(slot, 9, (1,) * (32 // streams)) for slot in range(streams)]))
        worker.run(Task(0, 0, 2, [Rows(slot, 0, 3, slot > 0) for slot in range(streams)]))


def describe(kernel, constants):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "tile_rows": constants.get("ROWS"),
        "shared_bytes": kernel.metadata.shared,
        "cubin_bytes": len(kernel.asm["cubin"]),
        "dots": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S+", ptx))),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def compile_for(capability, shape):
    variants, run = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **constants):
        kernel = run(self, *arguments, grid=grid, warmup=True, **constants)
        if kernel.hash not in variants:
            variants[kernel.hash] = describe(kernel, constants)

    with mock.patch.object(JITFunction, "run", compile_only):
        worker = make_runner(capability, shape)
        worker.allocate(100)
        worker.warm_up()
        warm = len(variants)
        serve_all_sorts(worker)
    found = list(variants.values())
    return {"warm": found[:warm], "late": found[warm:]}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    json.dump({name: compile_for(capability, SHAPES[name]) for name in sys.argv[2:] or SHAPES}, sys.stdout)
