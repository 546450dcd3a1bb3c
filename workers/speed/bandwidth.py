"""The bandwidth that speeds are given as shares of."""

import torch
from msgspec import Struct

from tf_actor.workers.speed.stopwatch import Stopwatch

_LEAST_REACHED = 0.6


class Bandwidth(Struct, frozen=True):
    """The figures are in bytes a second."""

    measured: float
    rated: float | None = None

    @property
    def peak(self) -> float:
        """The driver's figure counts two transfers a clock, which is wrong for some memory. So it is checked."""
        if self.rated and _LEAST_REACHED * self.rated <= self.measured <= self.rated:
            return self.rated
        return self.measured


def find_bandwidth(stopwatch: Stopwatch) -> Bandwidth:
    measured, device = stopwatch.reading_speed(), stopwatch.kernels.device
    if device.type != "cuda":
        return Bandwidth(measured)
    gpu = torch.cuda.get_device_properties(device)
    return Bandwidth(measured, 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width / 8)
