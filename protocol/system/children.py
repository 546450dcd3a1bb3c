"""A child process that an event loop can wait for."""

import asyncio
import contextlib
import multiprocessing
import signal
from collections.abc import Callable

import psutil

from tf_actor.protocol.system.concurrency import first_of
from tf_actor.protocol.system.process import start_child


class ChildProcess:
    """A function running in a freshly spawned interpreter."""

    def __init__(self, name: str, target: Callable[..., None], *arguments: object) -> None:
        self._process = multiprocessing.get_context("spawn").Process(
            target=target, args=arguments, name=name, daemon=True
        )
        start_child(self._process)
        self._gone = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._process.sentinel, self._notice_end)

    def _notice_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._process.sentinel)
        self._gone.set()

    @property
    def is_gone(self) -> bool:
        return self._gone.is_set()

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return 0.0

    async def ended(self, patience: float = 1.0) -> str:
        """Wait until it has ended, or been stopped for about `patience` seconds, and say which."""
        await first_of(self._gone.wait(), self._stands_still(patience))
        return (
            describe_exit(await self._reap()) if self._gone.is_set() else "hangs: it was stopped by a signal"
        )

    async def _stands_still(self, patience: float) -> None:
        """Twice in a row, since Ctrl-Z stops rank 0 too and may wake it first."""
        sightings = 0
        while sightings < 2:
            await asyncio.sleep(patience / 2)
            with contextlib.suppress(psutil.Error):
                stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
                sightings = sightings + 1 if stopped else 0

    async def _reap(self) -> int:
        while self._process.exitcode is None:  # noqa: ASYNC110  (its pipe closes just before it can be reaped)
            await asyncio.sleep(0.005)
        return self._process.exitcode

    async def stop(self) -> None:
        self._process.kill()
        await self._gone.wait()
        await self._reap()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return (
        f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"
    )
