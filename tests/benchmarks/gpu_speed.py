"""Each product and attention beside cuBLAS and PyTorch, then decode and prefill of an 8B Llama with random weights.

With TRITON_INTERPRET=1 it runs tiny sizes on the CPU. That shows that the script works, and nothing else.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import msgspec
import torch

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.footprint import Share
from tf_actor.protocol.families.formats import HALF
from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import (
    Load,
    Open,
    PageRun,
    Round,
    Rows,
    Slice,
)
from tf_actor.protocol.pages import pack_tokens, pages_for
from tf_actor.protocol.settings import ModelSettings, Settings
from tf_actor.protocol.system.process import is_interpreting
from tf_actor.recipes.setup.shapes import PUBLISHED
from tf_actor.workers.kernels.cuda.backend import CudaKernels, make_executor
from tf_actor.workers.resources import usable_cores
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA
from tf_actor.workers.speed.sizes import REAL, TINY
from tf_actor.workers.speed.stopwatch import Bandwidth, Stopwatch
from tf_actor.workers.speed.survey import HEADING, describe_timing, time_kernels

SIZES, CONFIG, DEPTH, CHUNK = (
    (TINY, TINY_LLAMA | {"model_type": "llama", "num_hidden_layers": 1}, 4, 8)
    if is_interpreting()
    else (REAL, PUBLISHED["meta-llama/Llama-3.1-8B"], 512, 2048)
)
BYTES_PER_PROCESS = 8 << 30  # for the largest product's experts, which cuBLAS gets in bfloat16


def make_stopwatch():
    torch.set_num_threads(1)
    return Stopwatch(CudaKernels(make_executor(0, None)))


def time_model(stopwatch, spec):
    """The device's seconds for a chunk, and for a decode step with each kind of sampling."""
    runner = Runner(stopwatch.kernels, Load("", spec, CHUNK, 1, CHUNK, CHUNK, threads=0, load_format="dummy"))
    pages = PageRun(0, 0, 0, list(range(pages_for(CHUNK))))
    runner.allocate(len(pages.pages))

    def seconds(rows, sampling):
        runner.open(
            Open(
                0,
                pack_tokens([at % spec.vocab_size for at in range(CHUNK)]),
                rows.start + rows.count,
                sampling,
            )
        )
        task = Round(0, [rows], [pages]) if rows.sample else Slice(0, 0, spec.layers, [rows], [pages])
        runner.run(task)  # which compiles, and records a step's graph
        return statistics.median(runner.run(task).seconds for _ in range(stopwatch.repeats))

    chunk = seconds(Rows(0, 0, CHUNK, False), Sampling())
    samplings = {"plain sampling": Sampling(), "top-k and top-p": Sampling(top_k=40, top_p=0.9)}
    return chunk, {name: seconds(Rows(0, DEPTH, 1, True), each) for name, each in samplings.items()}


def bytes_of_a_step(spec):
    """Of the embedding, only a row is read."""
    need = Share(spec, Settings(ModelSettings(max_model_len=DEPTH)), 0).footprint()
    return need.weights - spec.vocab_size * spec.hidden_size * HALF + need.context


def rehearse(sizes):
    """Without sizes, one layer of the model."""
    if sizes:
        list(time_kernels(make_stopwatch(), sizes))
    else:
        time_model(make_stopwatch(), msgspec.structs.replace(describe(CONFIG), layers=1))


def compile_side_by_side(free_bytes):
    """Triton keeps what it compiles on the disk. The timings need the GPU to themselves, so these are dropped."""
    parts = [None, replace(SIZES, products=())]
    parts += [replace(SIZES, products=(product,), attention=()) for product in SIZES.products]
    processes, began = (
        max(1, min(usable_cores(), len(parts), free_bytes // BYTES_PER_PROCESS)),
        time.monotonic(),
    )
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(rehearse, parts))
    print(f"Compiled in {time.monotonic() - began:.0f} s by {processes} processes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peak-gb-per-s", type=float, help="the memory's bandwidth, in place of what is found"
    )
    given, stopwatch = parser.parse_args().peak_gb_per_s, make_stopwatch()
    compile_side_by_side(stopwatch.kernels.free_bytes())
    found = stopwatch.bandwidth()
    bandwidth = Bandwidth(1e9 * given) if given else found
    device = "Interpreted, so no figure means anything" if is_interpreting() else torch.cuda.get_device_name()
    print(
        f"{device}. PyTorch reads {found.measured / 1e9:.0f} GB/s, and the peak is {bandwidth.peak / 1e9:.0f} GB/s."
    )
    print(HEADING)
    for timing in time_kernels(stopwatch, SIZES):
        print(describe_timing(timing, bandwidth), flush=True)
    spec = describe(CONFIG)
    chunk, steps = time_model(stopwatch, spec)
    print(f"Prefill of {CHUNK} tokens: {CHUNK / chunk:,.0f} tokens/s")
    for name, seconds in steps.items():
        share = bytes_of_a_step(spec) / seconds / bandwidth.peak
        print(f"One stream, {name}: {1 / seconds:.1f} tokens/s, {share:.0%} of peak")


if __name__ == "__main__":
    try:
        main()
    except OperatorError as error:
        sys.exit(str(error))
