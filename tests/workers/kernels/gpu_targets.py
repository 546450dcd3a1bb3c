"""Compile what a worker would launch, for a GPU that is not there, and print what came out as JSON.

The real runner drives the real back end over tensors without memory. It needs a process of its own,
where Triton is not interpreting.
"""

import json
import re
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tf_actor.protocol.configs.reading import describe
from tf_actor.protocol.to_worker import Load, Rows, Task
from tf_actor.recipes.shapes import PUBLISHED
from tf_actor.workers import runner
from tf_actor.workers.checkpoint import Checkpoint
from tf_actor.workers.kernels.cuda.backend import CudaKernels
from tf_actor.workers.kernels.cuda.interpreter import Interpreter
from tf_actor.workers.kernels.quantised import Encoding, Quantised
from tf_actor.workers.kernels.trellis import Trellis
from tf_actor.workers.peers import Peers

_SMOL = {"vocab_size": 49_152, "hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15}
_LLAMA = PUBLISHED["meta-llama/Llama-3.3-70B-Instruct"]
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_QWEN = {"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144}
# A config, ranks, and `--quantization`.
SHAPES = {
    "SmolLM2-360M in int8": (_SMOL | {"model_type": "llama", "num_key_value_heads": 5}, 1, "int8"),
    "Llama-3.3-70B": (_LLAMA, 4, None),
    "Llama-3.3-70B in FP8": (_LLAMA | {"quantization_config": {"quant_method": "fbgemm_fp8"}}, 4, None),
    "gpt-oss-120b": (PUBLISHED["openai/gpt-oss-120b"], 2, None),
    "Qwen3-30B-A3B in FP8": (
        _QWEN | {"num_attention_heads": 32, "head_dim": 128, "quantization_config": _FP8},
        2,
        None,
    ),
}
# One layer of each kind.
_V41 = PUBLISHED["Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1-2.9-bpw"] | {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 2, 1, 1],
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [384_006_168],
}
DEEPSEEK_SHAPES = {"DeepSeek-V4.1-Flash in EXL3": (_V41, 2, None)}
PROCESSORS = {90: 132, 120: 188, 121: 48}
SLOTS, MAX_ROWS, CONTEXT = 48, 2048, 131_072


class AbsentGpu(Interpreter):
    device, dtype, compiles = torch.device("meta"), torch.bfloat16, True

    def download(self, source):
        return torch.zeros(source.shape, dtype=source.dtype)


class AbsentPeers(Peers):
    def gather_columns(self, matrix, shares):
        pass


class AbsentCheckpoint(Checkpoint):
    def __init__(self, format):
        self._is_exl3 = format is not None and format.encoding == "exl3"

    def has_trellis(self, layer):
        return self._is_exl3 and not layer.endswith((".gate", ".weights_proj"))

    @cache  # noqa: B019
    def _trellis(self, outputs, inputs, bits):
        tiles = torch.empty(inputs // 16, outputs // 16, 16 * bits, dtype=torch.int16, device="meta")
        return Trellis(tiles, self.read("", inputs).half(), self.read("", outputs).half())

    def read_trellis(self, layer, outputs, inputs):
        return self._trellis(outputs, inputs, 6 if layer == "head" else 3)

    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    def read_matrix(self, layer, outputs, inputs, format):
        if not (format and format.encoding == "fp8" and layer.endswith("_proj")):
            return self.read(layer, outputs, inputs)
        group = format.block[1] if format.block else inputs
        return Quantised(
            _bytes(outputs, inputs), self.read("", outputs, inputs // group).float(), group, Encoding.FP8
        )

    def read_mxfp4(self, name, experts, outputs, inputs):
        return [
            Quantised(_bytes(outputs, inputs // 2), _bytes(outputs, inputs // 32), 32, Encoding.MXFP4)
        ] * experts


def absent_tables(load, peers):
    engram = load.spec.engram
    columns = engram.lookups * engram.width // peers.size

    def rows_for(layer, groups):
        return torch.empty(sum(rows.count for rows in groups), columns, dtype=torch.bfloat16)

    return mock.Mock(tables=engram.layers, rows_for=rows_for)


def _bytes(*shape):
    return torch.empty(shape, dtype=torch.uint8, device="meta")


def make_runner(capability, shape):
    config, ranks, quantization = shape
    spec = describe(config if "compress_ratios" in config else config | {"num_hidden_layers": 2})
    load = Load(
        "", spec, CONTEXT, SLOTS, MAX_ROWS, 4 * MAX_ROWS, threads=0, draft_rows=32, quantization=quantization
    )
    with (
        mock.patch.object(runner, "open_weights", lambda *_: AbsentCheckpoint(spec.stored_format)),
        mock.patch.object(runner, "Reader", absent_tables),
        mock.patch.object(runner.Builder, "rotary") as rotary,
    ):
        rotary.return_value = torch.empty(CONTEXT, spec.head_width, device="meta")
        return runner.Runner(
            CudaKernels(AbsentGpu(PROCESSORS[capability])), load, peers=AbsentPeers(ranks - 1, ranks)
        )


def serve_all_sorts(worker, layers):
    for rows in (1, 2, 15, 16, 17, 32, 33, 63, 64, 65, 128, 1000, MAX_ROWS):
        for start in (0, 100_001):
            worker.run(Task(0, 0, 1, [Rows(0, start, rows, True)]))
            worker.run(Task(0, 1, layers, [Rows(0, start, rows, True)]))
    for streams in (1, 2, 3, 8, 9, 16, 17, 32, 33, SLOTS):
        worker.run(Task(0, 0, layers, [Rows(slot, 7 * slot, 1, True) for slot in range(streams)]))
        worker.run(
            Task(0, 0, layers, [Rows.of_round(slot, 9, (1,) * (32 // streams)) for slot in range(streams)])
        )
        worker.run(Task(0, 0, layers, [Rows(slot, 0, 3, slot > 0) for slot in range(streams)]))


def summarise(kernel, constants):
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
            variants[kernel.hash] = summarise(kernel, constants)

    with mock.patch.object(JITFunction, "run", compile_only):
        worker = make_runner(capability, shape)
        worker.allocate(100)
        worker.warm_up()
        warm = len(variants)
        serve_all_sorts(worker, worker._load.spec.layers)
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
    shapes = SHAPES | DEEPSEEK_SHAPES
    json.dump({name: compile_for(capability, shapes[name]) for name in sys.argv[2:] or SHAPES}, sys.stdout)
