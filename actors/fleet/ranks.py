"""One rank, whether its worker is a child of this process or of an agent elsewhere."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from tf_actor.actors.fleet.ssh import SshSession
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_agent import (
    PULSE_SECONDS,
    SILENT_PULSES,
    Dismiss,
    Halt,
    Launch,
    Pulse,
    ToAgent,
    Welcome,
)
from tf_actor.protocol.messages.to_supervisor import Exited, Failed, Farewell, Fetched, FromAgent
from tf_actor.protocol.system.concurrency import first_of
from tf_actor.protocol.system.process import ChildProcess

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_FAREWELL_SECONDS = 2.0
"""Rank 0 waits at most this long for an agent to confirm that it has read its `Dismiss`."""
_REFUSAL_SECONDS = 10.0
"""A refusal gets longer, since an agent that missed it would wait out its whole time for joining."""


class RankFailure(OperatorError):
    """A restart may mend it."""


class Rank(ABC):
    def __init__(self, number: int, node: str = "") -> None:
        self.number = number
        self.name = f"Worker {number} on {node}" if node else f"Worker {number}"

    async def prepare(self) -> dict[str, str] | None:
        """Wait until the rank can launch. Returns its checkpoint's fingerprint, if it has its own copy."""
        return None

    @abstractmethod
    async def launch(self, life: int) -> None: ...

    @abstractmethod
    async def ended(self) -> str:
        """Wait for the launched worker to fail, and say how it did."""

    @abstractmethod
    async def halt(self) -> None:
        """Kill the worker, if there is one."""

    async def close(self, problem: str) -> None:
        await self.halt()


class LocalRank(Rank):
    def __init__(self, number: int, spawn: Callable[[int], ChildProcess]) -> None:
        super().__init__(number)
        self._spawn = spawn
        self._process: ChildProcess | None = None

    async def launch(self, life: int) -> None:
        try:
            self._process = self._spawn(life)
        except (OSError, OperatorError) as error:  # memory or descriptors may be short for a moment
            raise RankFailure(f"{self.name} could not be started: {str(error).rstrip('.')}.") from error

    async def ended(self) -> str:
        assert self._process
        return await self._process.ended()

    async def halt(self) -> None:
        if self._process:
            await self._process.stop()


class _Visit:
    """One agent, from its `Join` until it is lost."""

    def __init__(self, address: bytes) -> None:
        loop = asyncio.get_running_loop()
        self.address = address
        self.silent_pulses = 0
        self.fingerprint: asyncio.Future[dict[str, str]] = loop.create_future()
        self.lost: asyncio.Future[str] = loop.create_future()

    def lose(self, how: str) -> None:
        if not self.lost.done():
            self.lost.set_result(how)


class RemoteRank(Rank):
    def __init__(
        self,
        number: int,
        node: str,
        start_agent: Callable[[], SshSession] | None,
        send: Callable[[ToAgent, bytes], Awaitable[None]],
        join_seconds: float,
    ) -> None:
        """Without `start_agent`, somebody else starts it."""
        super().__init__(number, node)
        self._start_agent, self._send, self._join_seconds = start_agent, send, join_seconds
        self._agent: SshSession | None = None
        self._visit: _Visit | None = None
        self._checked: _Visit | None = None
        """This is the visit that `prepare` saw. An agent that has joined since must wait for the next one."""
        self._joined = asyncio.Event()
        self._refusal = ""
        self._refusal_was_read = asyncio.Event()
        self._life = 0
        self._exit: asyncio.Future[str] | None = None

    @property
    def address(self) -> bytes | None:
        """This is its agent's address, or None while it has no agent."""
        return self._visit.address if self._visit and not self._visit.lost.done() else None

    async def welcome(self, address: bytes, welcome: Welcome) -> None:
        self._visit = _Visit(address)
        self._joined.set()
        await self._send(welcome, address)

    def refuse(self, problem: str) -> None:
        self._refusal = problem
        self._refusal_was_read.clear()
        self._joined.set()

    def hear_stranger(self, last_words: Failed) -> None:
        """An agent that was refused repeats why as it ends."""
        if last_words.message == self._refusal:
            self._refusal_was_read.set()

    async def hear(self, message: FromAgent) -> None:
        assert self._visit
        self._visit.silent_pulses = 0
        match message:
            case Pulse():
                await self._send(message, self._visit.address)
            case Fetched(fingerprint) if not self._visit.fingerprint.done():
                self._visit.fingerprint.set_result(fingerprint)
            case Exited(life, how) if life == self._life and self._exit and not self._exit.done():
                self._exit.set_result(how)
            case Failed(problem, is_final=True):
                raise OperatorError(f"{self.name} cannot be restarted. {problem}")
            case Failed(problem):
                self._visit.lose(f"failed: {problem.rstrip('.')}")
            case Farewell():
                self._visit.lose("has left")

    def count_silence(self) -> None:
        """The fleet calls this once per pulse."""
        if self._visit:
            self._visit.silent_pulses += 1
            if self._visit.silent_pulses > SILENT_PULSES:
                seconds = SILENT_PULSES * PULSE_SECONDS
                self._visit.lose(f"has been silent for {seconds:g} s: its node or the link to it is down")

    async def prepare(self) -> dict[str, str]:
        if self.address is None:
            await self._await_join()
        visit = self._checked = self._visit
        assert visit
        await first_of(asyncio.shield(visit.fingerprint), asyncio.shield(visit.lost))
        if visit.lost.done():
            raise RankFailure(f"{self.name} {visit.lost.result()}.")
        return visit.fingerprint.result()

    async def _await_join(self) -> None:
        self._joined.clear()
        self._refusal = ""
        hints = ["Check that it runs, reaches the control port and has the secret"]
        if not self._start_agent:
            log.info("Waiting for worker %d to join.", self.number)
        try:
            async with asyncio.timeout(self._join_seconds):
                await first_of(self._joined.wait(), self._keep_starting_agent(hints))
        except TimeoutError:
            raise OperatorError(
                f"{self.name} did not join within {self._join_seconds:g} s. {hints[-1]}."
            ) from None
        if self._refusal:
            await first_of(self._refusal_was_read.wait(), asyncio.sleep(_REFUSAL_SECONDS))
            raise OperatorError(self._refusal)

    async def _keep_starting_agent(self, hints: list[str]) -> None:
        while self._start_agent:
            await self._stop_agent()
            self._agent = self._start_agent()
            hints.append(f"It {await self._agent.ended()}")
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.Future()

    async def launch(self, life: int) -> None:
        assert self._checked
        self._life, self._exit = life, asyncio.get_running_loop().create_future()
        await self._send(Launch(life), self._checked.address)

    async def ended(self) -> str:
        visit = self._checked
        assert visit and self._exit
        await first_of(asyncio.shield(self._exit), asyncio.shield(visit.lost), self._watch_agent(visit))
        return (self._exit if self._exit.done() else visit.lost).result()

    async def _watch_agent(self, visit: _Visit) -> None:
        visit.lose(await (self._agent.ended() if self._agent else asyncio.Future[str]()))

    async def halt(self) -> None:
        if self.address:
            await self._send(Halt(), self.address)

    async def close(self, problem: str) -> None:
        """A message that is unread when its connection ends may be lost, so this waits for the agent to leave."""
        if self._visit and self.address:
            await self._send(Dismiss(problem), self.address)
            left = self._agent.ended() if self._agent else asyncio.shield(self._visit.lost)
            await first_of(left, asyncio.sleep(_FAREWELL_SECONDS))
        await self._stop_agent()

    async def _stop_agent(self) -> None:
        if self._agent:
            await self._agent.stop()
