"""Each product and attention at real sizes, beside cuBLAS and PyTorch."""

from dataclasses import replace

import msgspec

from tf_actor.workers.selftest.messages import Outcome
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.speed.sizes import REAL, TINY, Sizes
from tf_actor.workers.speed.stopwatch import Stopwatch
from tf_actor.workers.speed.survey import describe_timing, time_kernels

_ATTENTION = "attention"


def timed_cases(sizes: Sizes) -> list[str]:
    return [*map(str, sizes.products), _ATTENTION]


def time_case(rig: Rig, name: str) -> Outcome:
    """Speed is reported and not judged. Only a GPU has the time for real sizes."""
    sizes, stopwatch = REAL if rig.kernels.device.type == "cuda" else TINY, Stopwatch(rig.kernels)
    products = tuple(product for product in sizes.products if str(product) == name)
    named = replace(sizes, products=products, attention=sizes.attention if name == _ATTENTION else ())
    bandwidth, timings = stopwatch.bandwidth(), list(time_kernels(stopwatch, named))
    lines = "\n".join(describe_timing(timing, bandwidth) for timing in timings)
    return Outcome(name, "passed", lines, msgspec.to_builtins({"bandwidth": bandwidth, "timings": timings}))
