"""Timing work by the device's own clock."""

import statistics
from collections.abc import Callable

import torch
from msgspec import Struct

from tf_actor.workers.kernels.interface import Kernels

_REPEATS = 15
_LEAST_REACHED = 0.6
_EVICTED_BYTES = 512 << 20  # several times any GPU's L2


class Timing(Struct, frozen=True):
    name: str
    seconds: float
    torch_seconds: float
    """This times the same work in bfloat16, which goes to cuBLAS or to PyTorch's own attention."""
    bytes_read: int
    """The weights, or the keys and values, that the work cannot avoid reading."""


class Bandwidth(Struct, frozen=True):
    """Speeds are given as shares of this. The figures are in bytes a second."""

    measured: float
    rated: float | None = None

    @property
    def peak(self) -> float:
        """The driver's figure counts two transfers a clock, which is wrong for some memory. So it is checked."""
        if self.rated and _LEAST_REACHED * self.rated <= self.measured <= self.rated:
            return self.rated
        return self.measured


class Stopwatch:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels, on_gpu = kernels, kernels.device.type == "cuda"
        self.repeats = _REPEATS if on_gpu else 1
        self._ballast = torch.zeros((_EVICTED_BYTES if on_gpu else 1 << 20) // 4, device=kernels.device)

    def compare(
        self, name: str, ours: Callable[[], None], theirs: Callable[[], object], bytes_read: int
    ) -> Timing:
        return Timing(name, self._seconds(ours), self._torch_seconds(theirs), bytes_read)

    def bandwidth(self) -> Bandwidth:
        """The measured figure is the speed at which PyTorch sums a large tensor."""
        measured = self._ballast.nbytes / self._torch_seconds(self._ballast.sum)
        if self.kernels.device.type != "cuda":
            return Bandwidth(measured)
        gpu = torch.cuda.get_device_properties(self.kernels.device)
        return Bandwidth(measured, 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width / 8)

    def _torch_seconds(self, work: Callable[[], object]) -> float:
        def step() -> None:
            work()

        return self._seconds(lambda: self.kernels.call(step))

    def _seconds(self, calls: Callable[[], None]) -> float:
        """The median replay of a graph, so that launching costs neither side anything."""
        kernels, timings = self.kernels, []
        kernels.run(calls, replay_key=calls)
        for _ in range(self.repeats):
            # This empties L2, and keeps the device busy while the replay is queued. Writing would leave dirty lines.
            self._ballast.sum()
            start = kernels.host.mark()
            kernels.run(calls, replay_key=calls)
            timings.append(kernels.host.mark().seconds_since(start))
        kernels.forget_replays()
        return statistics.median(timings)
