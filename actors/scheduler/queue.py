"""The priority queue. It holds the decode round, each prompt's prefill and the image encoder, as jobs.

A job stays in the queue until it is done, and gives one short task each time it comes first. Ranks are revised
after every task, which is how a job is preempted.
"""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tf_actor.actors.scheduler.pipeline import SentTask

Rank = tuple[float, ...]
"""The lowest goes first. It starts with the seconds until the job is due, and the rest breaks ties."""
BLOCKED: Rank = (math.inf,) * 3


class Cut(NamedTuple):
    """A job's next task would stop before this layer or step, and take this long."""

    end: int
    seconds: float


class Job(ABC):
    @property
    def is_done(self) -> bool:
        return False

    @abstractmethod
    def cut(self, seconds: float) -> Cut | None:
        """Size the next task to about so many seconds, without changing anything. None means not yet."""

    @abstractmethod
    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask | None:
        """Make that task, and move on as if it had run."""


class JobQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Job]] = []
        self._arrivals = itertools.count()

    def __iter__(self) -> Iterator[Job]:
        return (job for _, _, job in self._heap)

    def push(self, job: Job) -> None:
        heapq.heappush(self._heap, (BLOCKED, next(self._arrivals), job))

    def rerank(self, ranks: Mapping[Job, Rank]) -> None:
        """The other jobs keep their ranks, and those that are done leave."""
        self._heap = [(ranks.get(job, rank), at, job) for rank, at, job in self._heap if not job.is_done]
        heapq.heapify(self._heap)

    def first(self) -> Job | None:
        return self._heap[0][2] if self._heap and self._heap[0][0] < BLOCKED else None

    def in_order(self) -> list[Job]:
        return [job for _, _, job in sorted(self._heap)]
