"""One life of the workers, from their launch until one fails. The coordinator sees one recipient."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, TypeVar

from tf_actor.actors.actor import Mailbox, Recipient
from tf_actor.actors.fleet.ranks import Rank, RankFailure
from tf_actor.actors.fleet.storage import common_transfer
from tf_actor.protocol.messages.to_agent import PULSE_SECONDS, SILENT_PULSES
from tf_actor.protocol.messages.to_coordinator import Ready, Result, TaskDone
from tf_actor.protocol.messages.to_supervisor import Failed, FromWorker, Hello, Loading
from tf_actor.protocol.messages.to_worker import Task, ToWorker
from tf_actor.protocol.system.concurrency import all_of, first_of

# A task is given up after this long, plus this many times its estimate.
_TASK_GRACE_SECONDS, _TASK_GRACE_FACTOR = 20.0, 10

Expected = TypeVar("Expected")


class WorkerGroup:
    def __init__(
        self,
        life: int,
        ranks: Sequence[Rank],
        send: Callable[..., Awaitable[None]],
        on_progress: Callable[[Loading], None],
    ) -> None:
        self.life, self._ranks, self._send, self._on_progress = life, ranks, send, on_progress
        self.addresses: dict[bytes, Rank] = {}
        self._replies: list[Mailbox[FromWorker | Result]] = [Mailbox() for _ in ranks]
        self.results: Recipient[Result] = self._replies[0]
        """Results go here. Until it is replaced, `expect` gets them."""
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._unanswered: deque[Task] = deque()
        self._answers: defaultdict[int, list[Ready]] = defaultdict(list)
        self._lost_peer: asyncio.Queue[str] = asyncio.Queue()
        self._progressed_at = [0.0] * len(ranks)

    async def send(self, message: ToWorker) -> None:
        if isinstance(message, Task):
            self._unanswered.append(message)
        await self._send(message, *self.addresses)

    async def hear(self, address: bytes, message: FromWorker | Result) -> None:
        if isinstance(message, Hello):
            self.addresses[address] = self._ranks[message.rank]
        rank = self.addresses[address]
        match message:
            case TaskDone():
                self._unanswered.popleft()
                await self.results.send(message)
            case Ready(ticket):
                self._answers[ticket].append(message)
                if len(self._answers[ticket]) == len(self._ranks):
                    moved = [each.moved for each in self._answers.pop(ticket) if each.moved]
                    await self.results.send(Ready(ticket, common_transfer(moved) if moved else None))
            case Failed(problem, lost_peer=True):
                self._lost_peer.put_nowait(f"{rank.name} lost the other workers: {problem}")
            case Failed(problem):
                self._fail(f"{rank.name} failed: {problem}")
            case Loading():
                self._progressed_at[rank.number] = time.monotonic()
                if rank.number == 0:
                    self._on_progress(message)
            case _:
                await self._replies[rank.number].send(message)

    async def expect(self, kind: type[Expected], rank: int = 0) -> Expected:
        reply = await self._replies[rank].take()
        assert isinstance(reply, kind), f"expected {kind.__name__}, got {reply}"
        return reply

    async def expect_from_all(self, kind: type[Expected], seconds: float, task: str) -> list[Expected]:
        """The group fails if `seconds` pass in which no rank reports progress with its `task`."""
        replies: dict[int, Expected] = {}

        async def take(rank: int) -> None:
            replies[rank] = await self.expect(kind, rank)

        ranks = range(len(self._ranks))
        await first_of(all_of(*map(take, ranks)), self._await_silence(seconds))
        if late := [rank for rank in ranks if rank not in replies]:
            # The others are likely waiting for the one that fell silent first.
            culprit = self._ranks[min(late, key=self._progressed_at.__getitem__)]
            raise RankFailure(f"{culprit.name} did not {task} within {seconds:g} s.")
        return [replies[rank] for rank in ranks]

    async def _await_silence(self, seconds: float) -> None:
        left = seconds
        while left > 0:
            await asyncio.sleep(left)
            left = max(self._progressed_at) + seconds - time.monotonic()

    async def watch(self) -> NoReturn:
        """Raise the first failure."""
        watchers = all_of(self._watch_tasks(), self._watch_collectives(), *map(self._watch_rank, self._ranks))
        await first_of(asyncio.shield(self._failure), watchers)
        raise RankFailure(self._failure.result())

    def _fail(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result(cause)

    async def _watch_rank(self, rank: Rank) -> None:
        self._fail(f"{rank.name} {await rank.ended()}.")

    async def _watch_collectives(self) -> None:
        """A failed collective is named as the cause only if the rank that caused it does not show itself."""
        cause = await self._lost_peer.get()
        await asyncio.sleep((SILENT_PULSES + 2) * PULSE_SECONDS)
        self._fail(cause)

    async def _watch_tasks(self) -> None:
        watched, waited = None, 0.0
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            oldest = self._unanswered[0] if self._unanswered else None
            watched, waited = oldest, waited + PULSE_SECONDS if oldest is watched else 0.0
            if oldest and waited > _TASK_GRACE_SECONDS + _TASK_GRACE_FACTOR * oldest.expected_seconds:
                who = "Worker 0, or a rank that it waits for," if len(self._ranks) > 1 else "Worker 0"
                self._fail(f"{who} hangs: a task has taken {waited:.0f} s.")

    async def halt(self) -> None:
        self.addresses = {}
        await asyncio.gather(*(rank.halt() for rank in self._ranks))
