"""The agent: runs one rank's worker on behalf of a rank 0 elsewhere, and ends when it loses that rank 0.

It stays light and outlives its workers, so it keeps its pulse while they load, and can say how one died.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_agent import (
    PULSE_SECONDS,
    SILENT_PULSES,
    Dismiss,
    Halt,
    Launch,
    NodeFolders,
    Pulse,
    ToAgent,
    Welcome,
)
from tf_actor.protocol.messages.to_supervisor import (
    Exited,
    Failed,
    Farewell,
    Fetched,
    FromAgent,
    Join,
    Loading,
)
from tf_actor.protocol.messages.to_worker import Start
from tf_actor.protocol.system.concurrency import Background, all_of, first_of
from tf_actor.protocol.system.identity import checkpoint_fingerprint
from tf_actor.protocol.system.link import AsyncSpoke
from tf_actor.protocol.system.originals import ChangedError, Originals, of_workers
from tf_actor.protocol.system.process import spawn

log = logging.getLogger(__name__)

Fetch = Callable[[Welcome, Callable[[Loading], None]], Awaitable[NodeFolders]]
"""Brings the model onto this node, reports its progress from any thread, and returns where the files are."""


class Agent:
    def __init__(
        self, join: Join, start: Start, join_seconds: float, run_worker: Callable[[Start], None], fetch: Fetch
    ) -> None:
        self._join, self._start, self._join_seconds = join, start, join_seconds
        self._run_worker, self._fetch = run_worker, fetch
        self._link: AsyncSpoke[ToAgent, FromAgent] = AsyncSpoke(start.endpoint, ToAgent, start.secret)
        self._welcome: asyncio.Future[Welcome] = asyncio.get_running_loop().create_future()
        self._silent_pulses = 0
        self._progress: dict[str, Loading] = {}
        """Holds the latest report of each stage, until the next pulse takes it to rank 0."""
        self._originals: Originals | None = None
        self._worker = Background()

    async def run(self) -> None:
        """Return when rank 0 stops in good order. Anything else is an OperatorError."""
        try:
            await first_of(self._obey(), all_of(self._pulse(), self._fetch_first()), self._worker.watch())
            await self._link.send(Farewell())
        except OperatorError as error:
            await self._link.send(Failed(str(error), is_final=isinstance(error, ChangedError)))
            raise
        except asyncio.CancelledError:
            await self._link.send(Failed("it was told to stop"))
            raise
        finally:
            await self._worker.cancel()
            self._link.close()

    async def _pulse(self) -> None:
        await self._ask_to_join()
        while self._silent_pulses <= SILENT_PULSES:
            await self._link.send(Pulse())
            for stage in list(self._progress):
                await self._link.send(self._progress.pop(stage))
            self._silent_pulses += 1
            await asyncio.sleep(PULSE_SECONDS)
        raise OperatorError(f"Lost rank 0 at {self._start.endpoint}.")

    async def _ask_to_join(self) -> None:
        for _ in range(1 + round(self._join_seconds / PULSE_SECONDS)):
            await self._link.send(self._join)
            if (await asyncio.wait([self._welcome], timeout=PULSE_SECONDS))[0]:
                return
        raise OperatorError(
            f"Rank 0 at {self._start.endpoint} did not answer within {self._join_seconds:g} s. Check that it is "
            f"running, that this node has its secret, and that no other worker has rank {self._join.rank}."
        )

    async def _fetch_first(self) -> None:
        welcome = await asyncio.shield(self._welcome)
        log.info("Joined rank 0 at %s.", self._start.endpoint)
        if welcome.stand_in:
            log.warning("Rank 0 serves random weights (--load-format dummy).")
        folder, tables, drafter = await self._fetch(welcome, self._note_progress)
        self._start = replace(
            self._start,
            folder=str(folder),
            tables_folder=tables.folder if tables else None,
            draft_folder=str(drafter) if drafter else None,
        )
        self._originals = await asyncio.to_thread(of_workers, folder, tables)
        await self._link.send(Fetched(await asyncio.to_thread(checkpoint_fingerprint, folder, tables)))

    def _note_progress(self, progress: Loading) -> None:
        self._progress[progress.stage] = progress

    async def _obey(self) -> None:
        while True:
            message = await self._receive()
            self._silent_pulses = 0
            match message:
                case Welcome() if not self._welcome.done():
                    self._welcome.set_result(message)
                case Launch(life):
                    await self._worker.cancel()
                    self._worker.start(self._run_life(life))
                case Halt():
                    await self._worker.cancel()
                case Dismiss(problem) if problem:
                    raise OperatorError(problem)
                case Dismiss():
                    return

    async def _receive(self) -> ToAgent:
        try:
            return await self._link.receive()
        except msgspec.MsgspecError as error:
            raise OperatorError(f"Rank 0 speaks another version of the protocol: {error}.") from error

    async def _run_life(self, life: int) -> None:
        assert self._originals
        try:
            await self._originals.recover(partial(self._fetch, self._welcome.result(), self._note_progress))
            start = replace(
                self._start, life=life, stamps=self._originals.stamps, contents=self._originals.digest
            )
            process = spawn(f"worker-{start.rank}", self._run_worker, start)
        except OSError as error:
            await self._link.send(Exited(life, f"could not be started: {error}"))
            return
        try:
            await self._link.send(Exited(life, await process.ended()))
        finally:
            await process.stop()
