"""A command on another node, which an event loop can wait for."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Self

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.children import describe_exit
from tf_actor.protocol.system.concurrency import Background, first_of

log = logging.getLogger(__name__)

_LAST_LINES_SECONDS = 0.5
_MAX_LINE_BYTES = 4096
_LAST_WORDS_SECONDS = 2.0
"""An older line says nothing of why a session ended."""


class SshSession:
    """A command on another node, whose output goes to our log. It is expected to end when its input does."""

    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self._name, self._process = name, process
        self._last_line, self._last_line_at = "", 0.0
        self._background = Background()
        self._relay = self._background.start(self._relay_output())

    @classmethod
    async def start(cls, name: str, command: Sequence[str], first_line: str) -> Self:
        """`first_line` goes to its input, where no process list shows it."""
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            raise OperatorError(f"Cannot run {command[0]}: {error.strerror}.") from error
        assert process.stdin
        process.stdin.write(f"{first_line}\n".encode())
        return cls(name, process)

    async def _relay_output(self) -> None:
        assert self._process.stdout
        pending = b""
        while data := await self._process.stdout.read(_MAX_LINE_BYTES):
            *lines, pending = (pending + data).split(b"\n")
            if len(pending) >= _MAX_LINE_BYTES:
                lines, pending = [*lines, pending], b""
            for line in lines:
                self._log(line)
        self._log(pending)

    def _log(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._last_line = "".join(char if char.isprintable() else " " for char in text)
            self._last_line_at = time.monotonic()
            log.info("[%s] %s", self._name, self._last_line)

    async def ended(self) -> str:
        await first_of(self._process.wait(), self._background.watch())
        code = await self._process.wait()
        await asyncio.wait([self._relay], timeout=_LAST_LINES_SECONDS)
        is_recent = time.monotonic() - self._last_line_at < _LAST_WORDS_SECONDS
        last_words = f": {self._last_line.rstrip('.')}" if is_recent else ""
        return f"lost its ssh session, which {describe_exit(code)}{last_words}"

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()
        await self._process.wait()
        await self._background.cancel()
