"""An agent's ssh session, whose output goes to rank 0's log."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from subprocess import PIPE, STDOUT, Popen

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.concurrency import first_of, in_background_thread
from tf_actor.protocol.system.process import ChildProcess

log = logging.getLogger(__name__)

_LAST_LINES_SECONDS = 0.5  # ssh's helpers may keep its output open after it has ended
_MAX_LINE_BYTES = 4096
_LAST_WORDS_SECONDS = 2.0
"""An older line says nothing of why a session ended."""


class SshSession:
    """The command on the other node is expected to end when its input does."""

    def __init__(self, name: str, command: Sequence[str], first_line: str) -> None:
        """`first_line` goes to its input, where no process list shows it."""
        try:
            ssh = Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True)
        except OSError as error:
            raise OperatorError(f"Cannot run {command[0]}: {error.strerror}.") from error
        assert ssh.stdin and ssh.stdout
        self._name, self._child, self._input, self._output = name, ChildProcess(ssh), ssh.stdin, ssh.stdout
        self._last_line, self._last_line_at = "", 0.0
        self._relay = in_background_thread(self._relay_output)
        with contextlib.suppress(BrokenPipeError):  # `ended` will say why
            self._input.write(f"{first_line}\n".encode())
            self._input.flush()

    def _relay_output(self) -> None:
        with self._output:
            while line := self._output.readline(_MAX_LINE_BYTES):
                self._log(line)

    def _log(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._last_line = "".join(char if char.isprintable() else " " for char in text)
            self._last_line_at = time.monotonic()
            log.info("[%s] %s", self._name, self._last_line)

    async def ended(self) -> str:
        await first_of(self._child.exited(), asyncio.shield(self._relay))
        how = await self._child.exited()
        await asyncio.wait([self._relay], timeout=_LAST_LINES_SECONDS)
        is_recent = time.monotonic() - self._last_line_at < _LAST_WORDS_SECONDS
        last_words = f": {self._last_line.rstrip('.')}" if is_recent else ""
        return f"lost its ssh session, which {how}{last_words}"

    async def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        await self._child.stop()
