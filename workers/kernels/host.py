"""How the host moves data to and from a device, and times it, without ever waiting for it."""

import time

from torch import Tensor


class Mark:
    """A point in the device's work. This one is for a device that does the work before it returns."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        """Return once it is reached."""

    def seconds_since(self, earlier: "Mark") -> float:
        """Waits until it is reached."""
        return self._time - earlier._time


class Host:
    """This serves a device that shares the host's memory and its thread. Others override all of it."""

    def reserve_staging(self, largest_bytes: int) -> None:
        """Prepare for copies of up to this size."""

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copy, after the work queued so far. `source` may be changed at once."""
        target.copy_(source)

    def download(self, source: Tensor) -> Tensor:
        """A copy on the host, which may be read once a later mark is reached."""
        return source.clone()

    def copy_aside(self, target: Tensor, source: Tensor) -> None:
        """Copy now, beside the queued work and in no order with it. Any thread may call this."""
        target.copy_(source)

    def mark(self) -> Mark:
        return Mark()
