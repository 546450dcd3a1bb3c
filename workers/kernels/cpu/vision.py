"""`VisionKernels` on a CPU."""

from torch import Tensor

from tf_actor.workers.kernels.cpu.compiler import Floats, Kernel, helper
from tf_actor.workers.kernels.cpu.recorder import Recorder
from tf_actor.workers.kernels.cpu.simd import (
    LANES,
    Vector,
    exp,
    fma,
    larger,
    load_first,
    splat,
    store_first,
    where_at_least,
)
from tf_actor.workers.kernels.interface import strided
from tf_actor.workers.kernels.vision import VisionKernels


@helper
def _normal_tail(x: Vector) -> Vector:
    """The chance that a normal variable exceeds x, if that is positive, within 1e-7 (Abramowitz and Stegun, 7.1.26)."""
    scaled = x * splat(0.5**0.5)
    t = splat(1.0) / fma(scaled, splat(0.3275911), splat(1.0))
    series = fma(splat(1.061405429), t, splat(-1.453152027))
    series = fma(series, t, splat(1.421413741))
    series = fma(series, t, splat(-0.284496736))
    series = fma(series, t, splat(0.254829592))
    return series * t * splat(0.5) * exp(splat(0.0) - scaled * scaled)


@Kernel
def exact_gelu(row: int, scratch: Floats, x: Floats, x_stride: int, width: int) -> None:
    own = x + row * x_stride
    for at in range(0, width, LANES):
        values = load_first(own + at, width - at)
        tail = _normal_tail(larger(splat(0.0) - values, values))
        store_first(
            own + at, values * where_at_least(values, splat(0.0), splat(1.0) - tail, tail), width - at
        )


class CpuVisionKernels(VisionKernels):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def exact_gelu(self, x: Tensor) -> None:
        self._recorder.add(exact_gelu, len(x), *strided(x), x.shape[1])
