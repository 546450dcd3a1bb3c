"""All the ranks, the socket that they talk to, and the checks that one must pass to join."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import msgspec

from tf_actor.actors.fleet.group import WorkerGroup
from tf_actor.actors.fleet.launcher import Launcher
from tf_actor.actors.fleet.ranks import LocalRank, Rank, RemoteRank
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_agent import PULSE_SECONDS, Dismiss, Pulse, ToAgent, Welcome
from tf_actor.protocol.messages.to_coordinator import Result
from tf_actor.protocol.messages.to_supervisor import (
    Failed,
    Farewell,
    FromAgent,
    FromWorker,
    Hello,
    Join,
    Loading,
)
from tf_actor.protocol.messages.to_worker import ToWorker
from tf_actor.protocol.settings import Settings
from tf_actor.protocol.system.concurrency import all_of, first_of
from tf_actor.protocol.system.identity import software_versions
from tf_actor.protocol.system.link import Hub
from tf_actor.protocol.system.placement import Placement

log = logging.getLogger(__name__)

_FAREWELL_MS = 500

Incoming = FromWorker | FromAgent | Result
_SHARED_SECTIONS = ("model", "workers", "scheduler", "cache")


class Fleet:
    def __init__(
        self, settings: Settings, launcher: Launcher, on_progress: Callable[[Loading], None]
    ) -> None:
        self._settings, self._on_progress = settings, on_progress
        self._hub: Hub[Incoming, ToWorker | ToAgent] = Hub(launcher.endpoint, Incoming, launcher.secret)
        self._ranks = [self._make_rank(launcher, placement) for placement in launcher.placements]
        self._remote = {rank.number: rank for rank in self._ranks if isinstance(rank, RemoteRank)}
        self._versions = software_versions()  # these go on running here, whatever is installed later
        self._lives = itertools.count(1)
        self._group: WorkerGroup | None = None
        self._welcome: Welcome | None = None
        if self._remote:
            log.info("Workers join at %s.", self._hub.endpoint)

    def _make_rank(self, launcher: Launcher, placement: Placement) -> Rank:
        if placement.started_by == "rank 0":
            return LocalRank(placement.rank, lambda life: launcher.spawn(placement, self._hub.endpoint, life))
        by_ssh, join_seconds = placement.started_by == "ssh", self._settings.cluster.join_timeout_s
        start = partial(launcher.start_agent, placement, self._hub.endpoint) if by_ssh else None
        return RemoteRank(placement.rank, placement.node, start, self._hub.send, join_seconds)

    async def listen(self) -> None:
        await all_of(self._read(), self._count_silence())

    async def _read(self) -> None:
        while True:
            address, message = await self._hub.receive()
            group = self._group
            if group and (
                address in group.addresses or (isinstance(message, Hello) and message.life == group.life)
            ):
                assert isinstance(message, FromWorker | Result)
                await group.hear(address, message)
            elif isinstance(message, FromAgent):
                await self._hear_agent(address, message)

    def _rank_of_agent(self, address: bytes) -> RemoteRank | None:
        return next((rank for rank in self._remote.values() if rank.address == address), None)

    async def _hear_agent(self, address: bytes, message: FromAgent) -> None:
        if rank := self._rank_of_agent(address):
            await rank.hear(message)
            if isinstance(message, Loading):
                self._on_progress(Loading(f"{rank.name}: {message.stage}", message.done, message.total))
        elif isinstance(message, Join):
            await self._admit(address, message)
        elif isinstance(message, Failed):
            for rank in self._remote.values():
                rank.hear_stranger(message)
        elif isinstance(message, Pulse):
            await self._hub.send(Dismiss("Rank 0 has given this worker up."), address)

    async def _admit(self, address: bytes, join: Join) -> None:
        """An agent that comes too early, or for a rank that is taken, gets no answer and asks again."""
        rank = self._remote.get(join.rank)
        problem = _mismatch(join, self._settings, self._versions) or (
            "" if rank else f"Rank 0 runs worker {join.rank} itself."
        )
        if self._welcome is None:
            return
        if problem:
            log.warning("%s", problem)
            await self._hub.send(Dismiss(problem), address)
            if rank and rank.address is None:
                rank.refuse(problem)
        elif rank and rank.address is None:
            await rank.welcome(address, self._welcome)
            log.info("%s has joined.", rank.name)

    async def _count_silence(self) -> None:
        while self._remote:
            await asyncio.sleep(PULSE_SECONDS)
            for rank in self._remote.values():
                rank.count_silence()

    async def prepare(self, welcome: Welcome, fingerprint: Awaitable[Mapping[str, str]]) -> None:
        """Wait until every rank is there, with the same checkpoint as rank 0. They fetch it side by side."""
        self._welcome = welcome
        ours = asyncio.ensure_future(fingerprint)

        async def check(rank: Rank) -> None:
            theirs = await rank.prepare()
            if theirs is not None and (found := _differences(theirs, await asyncio.shield(ours))):
                raise OperatorError(f"{rank.name} has another checkpoint than rank 0: {found[0]}.")

        await all_of(ours, *map(check, self._ranks))

    async def launch(self) -> WorkerGroup:
        self._hub.restore()
        group = self._group = WorkerGroup(next(self._lives), self._ranks, self._hub.send, self._on_progress)
        for rank in self._ranks:
            await rank.launch(group.life)
        return group

    async def halt(self) -> None:
        if group := self._group:
            self._group = None
            await group.halt()

    async def close(self, problem: str) -> None:
        """Call this once `listen` has ended. `problem` is the cause, if rank 0 is failing."""
        await first_of(
            asyncio.gather(*(rank.close(problem) for rank in self._ranks)), self._read_last_words()
        )
        self._hub.close(_FAREWELL_MS if self._remote else 0)

    async def _read_last_words(self) -> None:
        while True:
            address, message = await self._hub.receive()
            if isinstance(message, Farewell | Failed) and (rank := self._rank_of_agent(address)):
                await rank.hear(Farewell())  # whatever its reason, it has gone


def _mismatch(join: Join, settings: Settings, versions: Mapping[str, str]) -> str:
    """Explain why the rank may not join, or return an empty string if it may."""
    if not 0 < join.rank < settings.workers.tp:
        return f"Rank {join.rank} tried to join, but rank 0 was started with --tp {settings.workers.tp}."
    sections = msgspec.to_builtins(settings)
    ours = {name: value for section in _SHARED_SECTIONS for name, value in sections[section].items()}
    theirs = {name: value for name, value in join.settings.items() if name in ours}
    if theirs.get("device") == "auto":  # rank 0 has resolved its own by now
        del theirs["device"]
    found = _differences(join.versions, versions) + _differences(
        theirs, {name: ours[name] for name in theirs}
    )
    return f"Worker {join.rank} does not match rank 0: {'; '.join(found)}." if found else ""


def _differences(theirs: Mapping[str, object], ours: Mapping[str, object]) -> list[str]:
    return [
        f"{name} is {_shown(theirs.get(name, 'missing'))} there and {_shown(ours.get(name, 'missing'))} here"
        for name in sorted({*theirs, *ours})
        if theirs.get(name) != ours.get(name)
    ]


def _shown(value: object) -> str:
    return "not set" if value is None else repr(value)
