"""Rank 0's side of the preparers: starts them, queues their work and replaces one that fails."""

import asyncio
import logging
import multiprocessing
from pathlib import Path

import msgspec
import zmq
from msgspec.structs import replace

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.bodies import Body
from tf_actor.actors.gateway.errors import ApiError, overloaded, unavailable
from tf_actor.actors.gateway.preparer.main import PREPARER, run_preparer
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.from_preparer import (
    Answered,
    Deferred,
    FromPreparer,
    Loaded,
    LoadFailed,
    Prepared,
    Rejected,
    Vocabulary,
)
from tf_actor.protocol.generation import Tile
from tf_actor.protocol.link import Hub
from tf_actor.protocol.process import start_child
from tf_actor.protocol.to_preparer import BodyPart, Prepare, ServedModel, ToPreparer

logger = logging.getLogger(__name__)

_SMALL_NICENESS = 2  # any lower a priority would show in the first token of a short request
_LARGE_NICENESS = 10

_Answer = Prepared | Answered | Deferred


class _ExitedError(Exception):
    """The process ended without answering."""


class _Process:
    """One life of a preparer. It has its own socket, so its successor never hears a late answer."""

    def __init__(self, served: ServedModel, socket_path: Path, niceness: int, kind: str) -> None:
        self._socket_path = socket_path
        self._hub: Hub[FromPreparer, ToPreparer] = Hub(f"ipc://{socket_path}", FromPreparer)
        self._address = b""
        self._process = multiprocessing.get_context("spawn").Process(
            target=run_preparer,
            args=(self._hub.endpoint, msgspec.msgpack.encode(served), niceness, kind),
            name=socket_path.name,
            daemon=True,
        )
        start_child(self._process)
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(self._process.sentinel, self._note_exit)

    async def send(self, order: Prepare, body: Body) -> None:
        for part in body.parts:
            await self._hub.send(BodyPart(bytes(part)), self._address)
            if body.is_large:
                await asyncio.sleep(0)  # a send never waits, so let tokens out in between
        await self._hub.send(order, self._address)

    async def receive(self, seconds: float) -> FromPreparer:
        """An answer, joined with the tiles that came ahead of it."""
        tiles = []
        while isinstance(answer := await self._receive_one(seconds), Tile):
            tiles.append(answer)
        if isinstance(answer, Prepared):
            return replace(answer, generation=replace(answer.generation, tiles=tuple(tiles)))
        return answer

    async def _receive_one(self, seconds: float) -> FromPreparer:
        message = asyncio.create_task(self._hub.receive())
        try:
            await asyncio.wait((message, self.exited), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not message.done():
                raise _ExitedError if self.exited.done() else TimeoutError
        finally:
            message.cancel()
        self._address, answer = message.result()
        return answer

    async def stop(self) -> None:
        self._process.kill()
        self._hub.close()
        self._socket_path.unlink(missing_ok=True)
        await asyncio.shield(self.exited)
        self._process.join()

    def _note_exit(self) -> None:
        self._loop.remove_reader(self._process.sentinel)
        self.exited.set_result(None)


class _Job(msgspec.Struct, frozen=True):
    order: Prepare
    body: Body
    answer: asyncio.Future[_Answer | ApiError]
    """Cancelled when the client hangs up."""


class _Lane:
    """A queue of requests, and the preparer that takes them one at a time."""

    def __init__(self, served: ServedModel, socket_stem: Path, niceness: int, kind: str) -> None:
        self._served, self._kind = served, kind
        self._socket_stem = socket_stem
        self._niceness = niceness
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue(limits.MAX_OPEN_REQUESTS)
        self._process: _Process | None = None
        self._lives = 0

    async def submit(self, order: Prepare, body: Body) -> _Answer:
        if self._jobs.full():
            raise overloaded("Too many requests are waiting to be tokenised.")
        job = _Job(order, body, asyncio.get_running_loop().create_future())
        self._jobs.put_nowait(job)
        answer = await job.answer
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def serve(self) -> None:
        while True:
            job = await self._jobs.get()
            await self._revive()
            if job.answer.cancelled():
                continue
            answer = await self._run(job)
            if not job.answer.cancelled():
                job.answer.set_result(answer)
            await self._revive()

    async def start(self) -> Vocabulary:
        """Replace the process, if there is one, by a new one that is ready."""
        await self.stop()
        try:
            answer = await self._launch().receive(limits.PREPARER_START_SECONDS)
        except TimeoutError:
            answer = LoadFailed(f"it took more than {limits.PREPARER_START_SECONDS:g} s")
        except _ExitedError:
            answer = LoadFailed("its process exited")
        except (OSError, zmq.ZMQError) as error:
            answer = LoadFailed(f"its process did not start: {error}")
        if isinstance(answer, Loaded):
            return answer.vocabulary
        assert isinstance(answer, LoadFailed)
        await self.stop()
        raise OperatorError(f"Cannot load the tokenizer of {self._served.root}: {answer.message}")

    async def stop(self) -> None:
        if self._process:
            await self._process.stop()
            self._process = None  # only now, so that a stop that is cancelled can be finished by the next

    def _launch(self) -> _Process:
        self._lives += 1
        self._process = _Process(
            self._served, Path(f"{self._socket_stem}-{self._lives}"), self._niceness, self._kind
        )
        return self._process

    async def _revive(self) -> None:
        if self._process is None or self._process.exited.done():
            logger.warning("Replacing %s", self._socket_stem.name)
            try:
                await self.start()
            except OperatorError as error:
                logger.error("%s", error)

    async def _run(self, job: _Job) -> _Answer | ApiError:
        if (process := self._process) is None:
            return unavailable("The tokenizer cannot be restarted.")
        seconds = limits.LARGE_PREPARE_SECONDS if job.body.is_large else limits.SMALL_PREPARE_SECONDS
        try:
            await process.send(job.order, job.body)
            answer = await process.receive(seconds)
        except TimeoutError:
            await self.stop()
            return ApiError(400, f"This request's template, tokens and schema took more than {seconds:g} s.")
        except _ExitedError:
            return unavailable("The tokenizer's process ended while it read this request.")
        if isinstance(answer, Rejected):
            return ApiError(answer.status, answer.message, answer.param, answer.code, answer.stream)
        assert isinstance(answer, _Answer)
        return answer


class Preparers:
    """Two lanes, so that a short request never waits behind a huge one, or behind a slow schema."""

    def __init__(self, served: ServedModel, runtime_dir: Path, kind: str = PREPARER) -> None:
        """`kind` names the class that each process runs, so that this one need not import it."""
        self._small = _Lane(served, runtime_dir / "preparer-small", _SMALL_NICENESS, kind)
        self._large = _Lane(served, runtime_dir / "preparer-large", _LARGE_NICENESS, kind)
        self._tasks: list[asyncio.Task[object]] = []

    async def start(self) -> Vocabulary:
        lanes = (self._small, self._large)
        starts = [asyncio.create_task(lane.start()) for lane in lanes]
        self._tasks += starts
        try:
            vocabularies = await asyncio.gather(*starts)
        except OperatorError:
            await self.close()
            raise
        self._tasks = [asyncio.create_task(lane.serve()) for lane in lanes]
        return vocabularies[0]

    async def prepare(self, order: Prepare, body: Body) -> Prepared:
        """For an order that names a `Dialect`."""
        prepared = await self._submit(order, body)
        assert isinstance(prepared, Prepared)
        return prepared

    async def answer(self, order: Prepare, body: Body) -> bytes:
        """For an order that names a `Query`. The answer is JSON."""
        answered = await self._submit(order, body)
        assert isinstance(answered, Answered)
        return answered.body

    async def _submit(self, order: Prepare, body: Body) -> _Answer:
        if not body.is_large:
            answer = await self._small.submit(replace(order, defers_grammar=True), body)
            if not isinstance(answer, Deferred):
                return answer
        return await self._large.submit(order, body)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(self._small.stop(), self._large.stop())
