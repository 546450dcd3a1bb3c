"""Our Triton kernels beside cuBLAS and PyTorch's attention, at the sizes of an 8B Llama.

With TRITON_INTERPRET=1 it runs tiny sizes on the CPU. That shows that the script works, and nothing else.
"""

import argparse
import statistics
from unittest import mock

import torch
from torch.nn import functional

from tf_actor.protocol.generation import Sampling
from tf_actor.protocol.model import ModelSpec
from tf_actor.protocol.pages import pages_for
from tf_actor.protocol.to_worker import Load, Open, PageRun, Rows, Task
from tf_actor.workers import runner
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.cuda.backend import CudaKernels
from tf_actor.workers.kernels.cuda.executors import make_executor
from tf_actor.workers.kernels.interface import Heads, PagedCache

LLAMA_8B = ModelSpec("llama", 128_256, 131_072, 32, 4096, 14_336, 32, 8, 128, 1e-5, 5e5, False, False)
TINY = ModelSpec("llama", 64, 512, 1, 32, 32, 2, 1, 16, 1e-5, 1e4, False, False)
CACHE_FLUSH_BYTES = 256 << 20


class Bench:
    def __init__(self, peak_gb_per_s):
        self.executor = make_executor(0, 0.9)
        self.kernels, self.on_gpu = CudaKernels(self.executor), self.executor.device.type == "cuda"
        self.spec, self.repeats = (LLAMA_8B, 15) if self.on_gpu else (TINY, 1)
        self.flush = torch.empty(
            CACHE_FLUSH_BYTES if self.on_gpu else 1, dtype=torch.uint8, device=self.executor.device
        )
        self.peak = 1e9 * peak_gb_per_s if peak_gb_per_s else self._rated_bandwidth()

    def _rated_bandwidth(self):
        if not self.on_gpu:
            return 1e9
        properties = torch.cuda.get_device_properties(self.executor.device)
        return 2 * properties.memory_clock_rate * 1000 * properties.memory_bus_width / 8

    def random(self, *shape):
        return torch.randn(shape, dtype=self.executor.dtype, device=self.executor.device) * 0.02

    def seconds(self, call):
        """The median replay of a graph, so that launching costs neither side anything. L2 starts cold."""
        call()
        replay, timings = self.executor.record(call), []
        for _ in range(self.repeats):
            self.flush.zero_()
            start = self.executor.mark()
            replay()
            timings.append(self.executor.mark().seconds_since(start))
        del replay
        self.executor.release_recordings()
        return statistics.median(timings)

    def compare(self, name, ours, theirs, bytes_read):
        mine, peer = self.seconds(ours), self.seconds(lambda: self.executor.enqueue(theirs))
        share = bytes_read / mine / self.peak
        print(f"{name:38} {1e6 * mine:10.1f} us {1e6 * peer:10.1f} us {peer / mine:7.2f}x {share:9.0%}")

    def matmul(self, rows, outputs, inputs):
        x, matrix, out = self.random(rows, inputs), self.random(outputs, inputs), self.random(rows, outputs)
        weight = self.kernels.pack(matrix)
        name = f"matmul {rows} x {inputs} x {outputs}"
        self.compare(
            name,
            lambda: self.kernels.linear(x, weight, out),
            lambda: functional.linear(x, matrix),
            matrix.nbytes,
        )

    def attention(self, rows, context):
        kernels, spec = self.kernels, self.spec
        heads, pages = Heads(spec.query_heads, spec.key_heads, spec.head_width), pages_for(context)
        table = torch.randperm(pages, dtype=torch.int32, device=kernels.device)[None]
        cache = PagedCache(kernels.make_pages(pages, 1, heads).normal_(), table)
        batch = BatchBuffers(kernels, rows).describe([Rows(0, context - rows, rows, False)], sampling=False)
        qkv, out = (
            self.random(rows, count * heads.width)
            for count in (heads.queries + 2 * heads.keys, heads.queries)
        )
        rotary = self.random(context, heads.width).float()
        queries = self.random(1, heads.queries, rows, heads.width)
        keys, values = (self.random(1, heads.keys, context, heads.width) for _ in range(2))
        # PyTorch gets contiguous keys and no rotary. Deep in a context it skips the mask, which hides under 1%.
        options = {"is_causal": rows == context, "enable_gqa": True}
        self.compare(
            f"attention {rows} rows, {context} keys",
            lambda: kernels.attention(qkv, heads, rotary, cache, 0, batch, out),
            lambda: functional.scaled_dot_product_attention(queries, keys, values, **options),
            cache.pages.nbytes,
        )

    def decode_round(self, depth, sampling):
        """Of the whole model, with random weights."""
        spec, sizes = self.spec, {}

        def read(name, *shape):
            tensor = self.random(*shape)
            sizes[name] = tensor.nbytes
            return tensor

        with mock.patch.object(runner, "open_weights") as checkpoint:
            checkpoint.return_value.read = read
            checkpoint.return_value.read_matrix = lambda layer, outputs, inputs, _: read(
                layer, outputs, inputs
            )
            worker = runner.Runner(self.kernels, Load("", spec, depth + 1, 1, 1, 1, threads=0))
        pages = list(range(pages_for(depth + 1)))
        worker.allocate(len(pages))
        worker.open(Open(0, bytes(4 * (depth + 1)), depth + 1, sampling))
        task = Task(0, 0, spec.layers, [Rows(0, depth, 1, True)], [PageRun(0, 0, 0, pages)])
        seconds = statistics.median([worker.run(task).seconds for _ in range(1 + self.repeats)][1:])
        cache_bytes = len(pages) * self.kernels.page_bytes(
            spec.layers, Heads(0, spec.key_heads, spec.head_width)
        )
        bytes_read = sum(sizes.values()) - sizes["model.embed_tokens.weight"] + cache_bytes
        share = bytes_read / seconds / self.peak
        print(f"One stream, top-k {sampling.top_k}: {1 / seconds:.1f} tokens/s, {share:.0%} of peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peak-gb-per-s", type=float, help="the memory bandwidth, if the driver's figures are wrong"
    )
    bench = Bench(parser.parse_args().peak_gb_per_s)
    spec = bench.spec
    print(
        f"{torch.cuda.get_device_name() if bench.on_gpu else 'Interpreted'}, peak {bench.peak / 1e9:.0f} GB/s"
    )
    print(f"{'':38} {'ours':>13} {'PyTorch':>13} {'speed':>8} {'of peak':>9}")
    qkv = (spec.query_heads + 2 * spec.key_heads) * spec.head_width
    hidden, wide, chunk = spec.hidden_size, spec.intermediate_size, spec.context // 64
    for rows in (1, 16, 256, chunk):
        for outputs, inputs in ((qkv, hidden), (hidden, hidden), (2 * wide, hidden), (hidden, wide)):
            bench.matmul(rows, outputs, inputs)
    for rows, context in ((1, chunk), (1, spec.context), (chunk, chunk), (chunk, spec.context)):
        bench.attention(rows, context)
    for sampling in (Sampling(), Sampling(top_k=40, top_p=0.9)):
        bench.decode_round(min(512, spec.context // 2), sampling)


if __name__ == "__main__":
    main()
