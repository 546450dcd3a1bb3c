"""A Python process whose output is read line by line, and whose last words are kept for the report."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence

from tf_actor.protocol.system.process import describe_exit
from tf_actor.recipes.options import OPTIONS

_LONGEST_LINE = 1 << 20
_KEPT_BYTES = 4096
_LAST_WORDS_SECONDS = 1.0
_STOP_SECONDS = 10.0
_SETTINGS = {"TF_ACTOR_RECIPE", *(name for option in OPTIONS.values() for name in option.variables)}


class Ended(Exception):
    """The process ended before it answered. The message says how."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self._name, self._process, self._tail = name, process, b""
        self._listening = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        assert self._process.stderr
        while data := await self._process.stderr.read(_KEPT_BYTES):
            self._tail = (self._tail + data)[-_KEPT_BYTES:]

    def write_line(self, text: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{text}\n".encode())

    async def read_line(self) -> str:
        assert self._process.stdout
        if (line := await self._process.stdout.readline()).endswith(b"\n"):
            return line.decode(errors="replace")
        raise await self._ending()

    async def read_to_end(self) -> bytes:
        assert self._process.stdout
        output = b""
        while data := await self._process.stdout.read(_LONGEST_LINE):
            output = (output + data)[:_LONGEST_LINE]
        if await self._process.wait():
            raise await self._ending()
        return output

    async def _ending(self) -> Ended:
        code = await self._process.wait()
        await asyncio.wait([self._listening], timeout=_LAST_WORDS_SECONDS)
        return Ended(f"{self._name} {describe_exit(code)}.\n{self.last_words}".strip(), code)

    @property
    def last_words(self) -> str:
        return self._tail.decode(errors="replace").strip()

    async def stack(self) -> str:
        """The process must print its stack on SIGUSR1."""
        self._tail = b""
        self._signal(signal.SIGUSR1)
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        return f"{self._name}: {self.last_words or 'no answer'}"

    async def stop(self, number: signal.Signals) -> None:
        self._signal(number)
        try:
            await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
        except TimeoutError:
            self._signal(signal.SIGKILL)
        self._listening.cancel()

    def _signal(self, number: signal.Signals) -> None:
        """`send_signal` may reap the process behind the event loop's back, which then loses its status."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


@contextlib.asynccontextmanager
async def running_module(
    name: str,
    arguments: Sequence[object],
    environment: Mapping[str, str] = {},
    stop_with: signal.Signals = signal.SIGKILL,
) -> AsyncIterator[Child]:
    """The operator's own settings are for their servers, so the process gets none of them."""
    inherited = {key: value for key, value in os.environ.items() if key not in _SETTINGS}
    offline, pipe = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}, asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", *map(str, arguments)),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        env={**inherited, **offline, **environment},
        limit=_LONGEST_LINE,
    )
    child = Child(name, process)
    try:
        yield child
    finally:
        await child.stop(stop_with)
