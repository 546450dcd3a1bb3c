"""The kernels' benchmark, at sizes that the interpreter can run."""

import os
import subprocess
import sys
import time
from typing import get_args, get_type_hints

import pytest
import torch

from tests.support.interpreter import needs_triton
from tests.test_layout import ROOT
from tests.workers.conftest import cpu_kernels
from tf_actor.workers.speed.sizes import TINY, Product
from tf_actor.workers.speed.stopwatch import Bandwidth, Stopwatch, Timing
from tf_actor.workers.speed.survey import describe_timing, time_kernels, time_product


def test_every_format_is_timed_on_values_of_a_real_size(kernels, monkeypatch):
    multiply, results = kernels.linear, []

    def noting(x, weight, out, routing):
        results.append(out.fill_(torch.nan))
        multiply(x, weight, out, routing=routing)

    monkeypatch.setitem(vars(kernels), "linear", noting)
    stopwatch = Stopwatch(kernels)
    timings = {timing.name: timing for timing in time_kernels(stopwatch, TINY)}
    assert {name.split()[0] for name in timings} == {
        *get_args(get_type_hints(Product)["format"]),
        "attention",
    }
    assert len(results) >= 2 * len(TINY.products) and all(0.5 < out.float().std() < 2 for out in results)
    assert timings["bf16 128 to 128, rows: 3"].bytes_read == 2 * 128 * 128
    assert timings["MXFP4 128 to 128, 2 of 3 experts, rows: 1"].bytes_read == 2 * 128 * (64 + 4)
    assert timings["EXL3 128 to 128, rows: 1"].bytes_read == 128 * 128 * 3 // 8
    assert stopwatch.bandwidth().peak > 1e6


def test_a_slow_kernel_shows_in_our_time_alone(monkeypatch):
    kernels = cpu_kernels(2)
    monkeypatch.setattr(kernels, "linear", lambda *_, **__: kernels.call(lambda: time.sleep(0.3)))
    [timing] = time_product(Stopwatch(kernels), Product("bf16", 32, 32), [1])
    assert timing.torch_seconds < 0.3 <= timing.seconds


@pytest.mark.parametrize(("rated", "share"), [(3000, "50%"), (None, "60%"), (5000, "60%"), (2000, "60%")])
def test_a_rated_bandwidth_counts_only_if_it_is_near_what_was_measured(rated, share):
    line = describe_timing(Timing("a", 2.0, 1.0, 3000), Bandwidth(2500, rated))
    assert line.split()[-2:] == ["0.50x", share]


@needs_triton
@pytest.mark.thorough
def test_the_benchmark_runs_to_its_end_in_the_interpreter():
    command, environment = (sys.executable, "-m", "tests.benchmarks.gpu_speed"), {"TRITON_INTERPRET": "1"}
    printed = subprocess.check_output(command, env=os.environ | environment, cwd=ROOT, text=True)
    assert printed.count(", rows: ") == len(TINY.products) * len(TINY.rows) + 2 * len(TINY.attention)
    assert printed.count("tokens/s") == 3
