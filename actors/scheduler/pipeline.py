"""The tasks that have been sent and not yet answered."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import Task

_DEPTH = 2  # one task running, and one queued so that the workers never wait for rank 0


@dataclass(eq=False)
class SentTask:
    task: Task
    is_round: bool
    runs: list[tuple[Request, int]]
    """For each row group, its request and that request's `run`."""
    work: Sequence[float]
    estimate: float
    ends_at: float = 0.0
    """Expected, until the answer comes."""


class Pipeline:
    def __init__(self) -> None:
        self.sent: deque[SentTask] = deque()
        self.next_id = 0
        self.last_answered = -1

    @property
    def is_full(self) -> bool:
        return len(self.sent) >= _DEPTH

    @property
    def has_drafts(self) -> bool:
        """If so, where the next round starts is not yet known."""
        return any(rows.draft for sent in self.sent for rows in sent.task.groups)

    def free_at(self, now: float) -> float:
        return max(now, self.sent[-1].ends_at) if self.sent else now

    def add(self, sent: SentTask, now: float) -> None:
        sent.ends_at = self.free_at(now) + sent.estimate
        self.sent.append(sent)
        self.next_id += 1

    def finish(self, task_id: int, now: float) -> SentTask:
        finished = self.sent.popleft()
        assert finished.task.id == task_id
        self.last_answered = task_id
        finished.ends_at = ends_at = now
        for sent in self.sent:
            sent.ends_at = ends_at = ends_at + sent.estimate
        return finished
