"""Timing work by the device's own clock."""

import statistics
from collections.abc import Callable

import torch
from msgspec import Struct

from tf_actor.workers.kernels.interface import Kernels

_REPEATS = 15
_EVICTED_BYTES = 512 << 20  # several times any GPU's L2


class Timing(Struct, frozen=True):
    name: str
    seconds: float
    torch_seconds: float
    """This times the same work in bfloat16, which goes to cuBLAS or to PyTorch's own attention."""
    bytes_read: int
    """The weights, or the keys and values, that the work cannot avoid reading."""

    @property
    def speed(self) -> float:
        """Above 1, ours is the faster."""
        return self.torch_seconds / self.seconds

    def share_of(self, bytes_per_second: float) -> float:
        return self.bytes_read / self.seconds / bytes_per_second


class Stopwatch:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels, on_gpu = kernels, kernels.device.type == "cuda"
        self.repeats = _REPEATS if on_gpu else 1
        self._ballast = torch.zeros((_EVICTED_BYTES if on_gpu else 1 << 20) // 4, device=kernels.device)

    def compare(
        self, name: str, ours: Callable[[], None], theirs: Callable[[], object], bytes_read: int
    ) -> Timing:
        return Timing(name, self._seconds(ours), self._torch_seconds(theirs), bytes_read)

    def reading_speed(self) -> float:
        """The bytes a second at which PyTorch sums a large tensor."""
        return self._ballast.nbytes / self._torch_seconds(self._ballast.sum)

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
