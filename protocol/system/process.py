"""A child process as its parent's event loop sees it, and what that child does first."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import Popen

import psutil

from tf_actor.protocol.system.concurrency import first_of, in_background_thread

_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """Wraps a process that has been started: a worker, a preparer, a pool or ssh."""

    def __init__(self, process: BaseProcess | Popen[bytes]) -> None:
        self._process = process
        self._reaped = in_background_thread(process.wait if isinstance(process, Popen) else process.join)

    @property
    def is_gone(self) -> bool:
        return self._reaped.done()

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return 0.0

    async def exited(self) -> str:
        """Wait until it has exited, and say how."""
        await asyncio.shield(self._reaped)
        code = self._process.returncode if isinstance(self._process, Popen) else self._process.exitcode
        assert code is not None
        return describe_exit(code)

    async def ended(self, patience: float = 1.0) -> str:
        """Wait until it has exited, or been stopped for about `patience` seconds, and say which."""
        await first_of(self.exited(), self._stands_still(patience))
        return await self.exited() if self.is_gone else "hangs: it was stopped by a signal"

    async def _stands_still(self, patience: float) -> None:
        """It must be seen stopped twice in a row, since Ctrl-Z stops rank 0 too and may wake it first."""
        sightings = 0
        while sightings < 2:
            await asyncio.sleep(patience / 2)
            with contextlib.suppress(psutil.Error):
                stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
                sightings = sightings + 1 if stopped else 0

    async def stop(self, grace_seconds: float = 0) -> None:
        """Kill it, unless it obeys SIGTERM within the grace, and wait until it is gone."""
        if grace_seconds:
            self._process.terminate()
            await asyncio.wait([self._reaped], timeout=grace_seconds)
        self._process.kill()
        await self.exited()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"


def spawn(name: str, target: Callable[..., None], *arguments: object, daemon: bool = True) -> ChildProcess:
    """Run a function in a new interpreter. A `daemon` may not spawn children of its own."""
    process = multiprocessing.get_context("spawn").Process(
        target=target, args=arguments, name=name, daemon=daemon
    )
    _leave_a_lost_directory()
    # The child starts deaf to Ctrl-C, which would otherwise print a traceback until it reaches `follow_parent`.
    resource_tracker.ensure_running()  # starting that helper unblocks the signal again
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return ChildProcess(process)


def _leave_a_lost_directory() -> None:
    """A child starts by entering its parent's working directory, which may have been deleted since."""
    try:
        os.chdir(Path.cwd())
    except OSError:
        os.chdir("/")


def is_interpreting() -> bool:
    """Whether Triton runs its kernels on the CPU, in which case `--device cuda` needs no GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def follow_parent() -> None:
    """End this process when its parent ends, however that happens, and leave Ctrl-C to the parent."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # Unlike the thread below, this also reaches a process that is stopped or holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)
