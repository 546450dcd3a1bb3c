"""Timing every kernel in turn, and showing the results."""

from collections.abc import Iterator

from tf_actor.workers.speed.attention import time_attention
from tf_actor.workers.speed.bandwidth import Bandwidth
from tf_actor.workers.speed.products import time_product
from tf_actor.workers.speed.sizes import Sizes
from tf_actor.workers.speed.stopwatch import Stopwatch, Timing

HEADING = f"{'':52} {'ours':>13} {'PyTorch':>13} {'speed':>8} {'of peak':>8}"


def time_kernels(stopwatch: Stopwatch, sizes: Sizes) -> Iterator[Timing]:
    """Each comes as soon as it is measured, so that a run that is cut short still tells something."""
    for product in sizes.products:
        yield from time_product(stopwatch, product, sizes.rows)
    for rows, context in sizes.attention:
        yield time_attention(stopwatch, sizes.heads, rows, context)


def describe_timing(timing: Timing, bandwidth: Bandwidth) -> str:
    """A line to go under `HEADING`."""
    times = " ".join(f"{1e6 * seconds:10.1f} us" for seconds in (timing.seconds, timing.torch_seconds))
    return f"{timing.name:52} {times} {timing.speed:7.2f}x {timing.share_of(bandwidth.peak):8.0%}"
