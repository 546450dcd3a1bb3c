"""Keeps a log that is blocked, closed or full from stopping a server.

Standard output and error become pipes that a thread always empties. Children inherit them, so neither our own
lines nor those that a library prints in a worker can wait or fail. What cannot be passed on is dropped and counted.
"""

import contextlib
import faulthandler
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

MAX_UNWRITTEN_BYTES = 1024 * 1024

_FLUSH_SECONDS = 1.0
_PIPE_BYTES = 64 * 1024
_STDOUT, _STDERR = 1, 2


class Relay:
    """Passes on to `outlet` whatever is written to `inlet`."""

    def __init__(self, outlet: int) -> None:
        self.outlet = outlet
        self._pipe, self.inlet = os.pipe()
        os.set_blocking(self._pipe, False)
        self._changed = threading.Condition()
        self._unwritten: deque[bytes | int] = deque()
        """A number stands for the lines that were dropped at its place."""
        self._unwritten_bytes = 0
        self._lost_lines = 0
        self._is_mid_line = False
        for work in (self._keep_reading, self._keep_writing):
            threading.Thread(target=work, name="log-relay", daemon=True).start()

    def flush(self, seconds: float) -> bool:
        """Whether the outlet has been offered everything within that time."""
        with self._changed:
            self._read()
            return self._changed.wait_for(lambda: not self._unwritten, seconds)

    def _keep_reading(self) -> None:
        while select.select([self._pipe], [], []):
            with self._changed:
                self._read()

    def _read(self) -> None:
        try:
            text = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return
        if self._unwritten_bytes + len(text) <= MAX_UNWRITTEN_BYTES:
            self._unwritten.append(text)
            self._unwritten_bytes += len(text)
        elif len(self._unwritten) > 1 and isinstance(dropped := self._unwritten[-1], int):
            self._unwritten[-1] = dropped + text.count(b"\n")
        else:
            self._unwritten.append(text.count(b"\n"))
        self._changed.notify_all()

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                item = self._unwritten[0]
            text, dropped = (b"", item) if isinstance(item, int) else (item, 0)
            self._lost_lines += dropped
            self._report_loss()
            self._lost_lines += (text if self._lost_lines else self._write(text)).count(b"\n")
            with self._changed:
                self._unwritten.popleft()
                self._unwritten_bytes -= len(text)
                self._changed.notify_all()

    def _report_loss(self) -> None:
        if self._lost_lines:
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} WARNING log dropped_lines={self._lost_lines}\n"
            if not self._write(b"\n" * self._is_mid_line + line.encode()):
                self._lost_lines = 0

    def _write(self, text: bytes) -> bytes:
        """Returns the part that the outlet refused."""
        while text:
            try:
                written = os.write(self.outlet, text)
            except BlockingIOError:
                select.select([], [self.outlet], [])
            except OSError:
                break
            else:
                self._is_mid_line, text = not text[:written].endswith(b"\n"), text[written:]
        return text


_relays: dict[int, Relay] = {}
"""Each is listed under the descriptor that it has taken over."""


@contextlib.contextmanager
def relayed_output() -> Iterator[None]:
    _open_missing_streams()
    _relays[_STDERR] = Relay(os.dup(_STDERR))
    # One relay keeps the order of the two streams where they share a file.
    is_shared = os.path.sameopenfile(_STDOUT, _STDERR)
    _relays[_STDOUT] = _relays[_STDERR] if is_shared else Relay(os.dup(_STDOUT))
    for descriptor, relay in _relays.items():
        os.dup2(relay.inlet, descriptor)
    faulthandler.enable(_relays[_STDERR].outlet)  # a crash takes the relay with it
    try:
        yield
    finally:
        _end_relays()


def is_terminal() -> bool:
    """Say whether standard error ends up on a terminal, through any relay."""
    return os.isatty(_relays[_STDERR].outlet if _relays else _STDERR)


def exit_at_once(status: int) -> NoReturn:
    """Wait for no thread, and for the log only a moment."""
    _end_relays()
    os._exit(status)


def _end_relays() -> None:
    """A blocked outlet is not given back, since a last line would then keep the process from ending."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    while _relays:
        descriptor, relay = _relays.popitem()
        if relay.flush(_FLUSH_SECONDS):
            os.dup2(relay.outlet, descriptor)


def _open_missing_streams() -> None:
    """Otherwise a socket would get the number of a stream that was closed, and with it the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
