"""Runs every CPU kernel on fixed inputs. As a program, it prints what came out and how it was compiled."""

import hashlib
import json
import sys

import torch

from tests.workers.kernels import harness
from tests.workers.kernels.test_rows import stored_matrix
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.kernels.cpu import attention, matmul, norm, sampling, tile
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.kernels.cpu.compiler import Kernel
from tf_actor.workers.kernels.interface import Heads


def _norm(kernels):
    yield harness.rms_norm(kernels, harness.activations(kernels, 9, 203), torch.randn(203), 1e-5)


def _matmul(kernels):
    x = harness.activations(kernels, 107, 131)
    for storage in harness.STORAGES:
        first, second = (harness.matrix(83, 131, storage) for _ in range(2))
        yield harness.embed(kernels, kernels.pack(first), torch.arange(83)[None], [Rows(0, 0, 83, False)])
        for rows in (*range(1, 13), 107):
            yield harness.linear(kernels, x[:rows], kernels.pack(first, second[:, 0]), x[:rows, :83])
            yield harness.linear(kernels, x[:rows], kernels.pack_gated(first, second))
    for encoding in Encoding:
        weight = kernels.pack(stored_matrix(83, 128, encoding)[0])
        yield from (harness.linear(kernels, x[:rows, :128], weight) for rows in (1, 5, 107))


def _attention(kernels):
    for heads in (Heads(9, 3, 64), Heads(2, 2, 22), Heads(2, 1, 48, is_fp8=True)):
        tasks = [[Rows(0, 0, 590, False)], [Rows(0, 590, 9, False)], [Rows(0, 599, 1, False)]]
        yield harness.Sequences(kernels, heads, [600]).attend(kernels, tasks)


def _sampling(kernels):
    settings = {"top_k": 200, "top_p": 0.9, "repetition_penalty": 1.2, "top_logprobs": 5}
    drawer = harness.Drawer(kernels, 1001, [Sampling(seed=seed, **settings) for seed in range(4)])
    for logits in torch.randn(20, 1001) * 3:
        for drawn in drawer.draw(logits):
            yield torch.tensor([(drawn.token, drawn.logprob), *drawn.alternatives])


CASES = {"norm": _norm, "matmul": _matmul, "attention": _attention, "sampling": _sampling}


def digests(kernels, names=CASES):
    torch.manual_seed(0)
    outputs = {name: b"".join(out.numpy().tobytes() for out in CASES[name](kernels)) for name in names}
    return {name: hashlib.sha256(output).hexdigest() for name, output in outputs.items()}


def _cache_hits():
    members = [member for module in (attention, matmul, norm, sampling) for member in vars(module).values()]
    members += map(matmul.multiplier, matmul.PRODUCTS.values())
    used = [member for member in members if isinstance(member, Kernel) and "compiled" in vars(member)]
    return [kernel.compiled.cache_hits for kernel in used]


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = digests(CpuKernels(2), sys.argv[1:] or CASES)
    print(json.dumps({"digests": found, "cache_hits": _cache_hits(), "tile_rows": tile.TILE_ROWS}))
