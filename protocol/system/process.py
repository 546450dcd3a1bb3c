"""How rank 0 starts a child process, and what that child does first."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def start_child(process: BaseProcess) -> None:
    """Start it deaf to Ctrl-C, which would otherwise print a traceback until it reaches `follow_parent`."""
    _leave_a_lost_directory()
    resource_tracker.ensure_running()  # starting that helper unblocks the signal again
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _leave_a_lost_directory() -> None:
    """A child starts by entering its parent's working directory, which may have been deleted since."""
    try:
        os.chdir(Path.cwd())
    except OSError:
        os.chdir("/")


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector off what large libraries make as they load, which it would search again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
