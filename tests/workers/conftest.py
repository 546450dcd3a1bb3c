"""Every test that takes `kernels` runs on both back ends: `cuda` on a GPU, or else `interpreted`.

The interpreter is about a thousand times slower, so by default it gets a few cases of each test.
"""

from collections import defaultdict
from functools import cache

import pytest
import torch

from tests.support.interpreter import HAS_TRITON, remember_types
from tf_actor.workers.kernels.cpu.backend import CpuKernels

TRITON = "cuda" if torch.cuda.is_available() else "interpreted"
INTERPRETED_CASES = 3

cpu_kernels = cache(CpuKernels)


def _triton_configurations():
    if not HAS_TRITON:
        pytest.skip("Triton is not available on this platform")
    from tf_actor.workers.kernels.cuda.backend import CudaKernels, make_executor

    if TRITON == "interpreted":
        remember_types()
    executors = [make_executor(0, 0.9) for _ in range(2 if TRITON == "interpreted" else 3)]
    for executor, processors in zip(executors[1:], (0, 1000), strict=False):  # never split, always split
        executor.processors = processors
    return [CudaKernels(executor) for executor in executors]


@pytest.fixture(scope="session", params=["cpu", TRITON])
def configurations(request):
    """One back end, set up in every way that must not change a bit."""
    return (
        [cpu_kernels(threads) for threads in (2, 1, 3)]
        if request.param == "cpu"
        else _triton_configurations()
    )


@pytest.fixture(scope="session")
def kernels(configurations):
    return configurations[0]


@pytest.fixture(autouse=True)
def _like_a_worker():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its spinning threads would starve the kernels' own


def pytest_collection_modifyitems(config, items):
    interpreted = defaultdict(list)
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("configurations") == "interpreted":
            interpreted[item.function].append(item)
    dropped = [item for cases in interpreted.values() for item in _beyond_the_interpreter(cases)]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


def _beyond_the_interpreter(cases):
    marker = cases[0].get_closest_marker("cases_without_gpu")
    count = marker.args[0] if marker else INTERPRETED_CASES
    kept = {len(cases) - 1 - len(cases) * step // count for step in range(count)}  # spread, with the last
    return [case for index, case in enumerate(cases) if index not in kept]
