"""The tasks that have been sent and not yet answered."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import Task

_DEPTH = 2  # One task runs, and one is queued so that the workers never wait for rank 0.


@dataclass(eq=False)
class SentTask:
    task: Task
    runs: list[tuple[Request, int]]
    """Each row group belongs to this request, in this `run` of it."""
    work: Sequence[float]
    cost: CostModel
    """It gave the estimate, and learns from the result."""
    ends_at: float = 0.0
    """This is an estimate until the answer comes."""
    overrun: float = 0.0
    """The answer came so much later than that estimate."""
    bound: float = 0.0
    """The gaps that it ends were planned for this bound."""

    @property
    def requests(self) -> list[Request]:
        return [request for request, _ in self.runs]


class Pipeline:
    def __init__(self) -> None:
        self.sent: deque[SentTask] = deque()
        self.next_id = 0
        self.last_answered = -1
        self.last_draws: dict[Request, SentTask] = {}
        """Each stream's next gap starts when this task ends."""

    @property
    def is_full(self) -> bool:
        return len(self.sent) >= _DEPTH

    @property
    def has_drafts(self) -> bool:
        """While drafts are in flight, the position at which the next round starts is not known."""
        return any(rows.draft for sent in self.sent for rows in sent.task.groups)

    def free_at(self, now: float) -> float:
        return max(now, self.sent[-1].ends_at) if self.sent else now

    def room(self, most: float, now: float) -> float:
        """Return how many more seconds of work may be in flight."""
        return most - (self.free_at(now) - now)

    def add(self, sent: SentTask, now: float) -> None:
        sent.ends_at = self.free_at(now) + sent.task.expected_seconds
        self.sent.append(sent)
        self.next_id += 1
        self.last_draws |= {request: sent for request in sent.requests if request.state == "decode"}

    def finish(self, task_id: int, now: float) -> SentTask:
        finished = self.sent.popleft()
        assert finished.task.id == task_id
        self.last_answered = task_id
        finished.overrun = now - finished.ends_at
        finished.ends_at = ends_at = now
        for sent in self.sent:
            sent.ends_at = ends_at = ends_at + sent.task.expected_seconds
        return finished
