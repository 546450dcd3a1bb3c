"""What slicing by layers gains over small chunks at the same gap, on a random mixture of experts.

A prompt is prefilled in tasks that each take at most `--slice-ms`: as chunks that pass every layer at once,
or as large chunks that pass a few. Each chunk reads nearly every expert, so fewer chunks read less.
"""

import argparse
import random
import time
from statistics import median

import torch

from tests.support.driver import Driver
from tests.support.server import short_folder
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.resources import usable_cores
from tf_actor.workers.selftest.checkpoints.families import write_family

LAYERS, TOKENS = 16, 1024
SHAPE = {"hidden_size": 384, "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


def prefill(driver, chunk, layers):
    """Each task's seconds, and the token drawn."""
    driver.open(0, random.Random(0).choices(range(300), k=TOKENS))
    seconds = []
    for start in range(0, TOKENS, chunk):
        rows = Rows(0, start, min(chunk, TOKENS - start), start + chunk >= TOKENS)
        for first in range(0, LAYERS, layers):
            started = time.perf_counter()
            drawn = driver.run([rows], first, first + layers)
            seconds.append(time.perf_counter() - started)
    return seconds, drawn[0]


def largest_that_fits(driver, layers, chunks, limit):
    best = None
    for chunk in chunks:
        seconds, drawn = min((prefill(driver, chunk, layers) for _ in range(2)), key=lambda run: sum(run[0]))
        if median(seconds) > limit:
            break
        best = chunk, median(seconds), TOKENS / sum(seconds), drawn
    assert best, "no chunk fits: raise --slice-ms"
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slice-ms", type=float, default=30)
    limit = parser.parse_args().slice_ms / 1000
    with short_folder() as folder:
        write_family(folder, "qwen3_moe", **SHAPE, num_hidden_layers=LAYERS)
        torch.set_num_threads(1)
        driver = Driver(CpuKernels(usable_cores()), folder, context=TOKENS + 1, slots=1)
        small = largest_that_fits(driver, LAYERS, (4, 6, 8, 12, 16, 24, 32, 48, 64), limit)
        sliced = largest_that_fits(driver, 1, (64, 128, 256, 342, 512, 1024), limit)
    assert small[3] == sliced[3], "the cut changed the output"
    for name, (chunk, task, rate, _) in ("whole small chunks", small), ("a layer at a time", sliced):
        print(f"{name:20} {chunk:5} rows, median task {task * 1000:5.1f} ms, {rate:6.0f} tokens/s")
    print(f"Slicing gains {sliced[2] / small[2]:.1f}x.")
