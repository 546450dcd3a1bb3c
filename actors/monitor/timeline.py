"""The recent past, as the dashboard draws it. It is recorded only while a page keeps asking for it."""

from collections import deque
from itertools import islice

from msgspec import Struct

from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.protocol.to_admin import RequestStatus
from tf_actor.protocol.to_gateway import FinishReason

MAX_SPANS = 1024
MAX_ENDED = 5
WATCH_SECONDS = 10.0
"""How long recording goes on after a page last asked."""

_MAX_PARTS = 8


class Part(Struct, frozen=True, gc=False):
    """One request's rows in a prefill slice."""

    id: str
    start: int
    count: int


class Span(Struct, frozen=True, omit_defaults=True):
    """A task on the workers. Times are the coordinator's, in seconds."""

    start: float
    end: float
    first_layer: int
    end_layer: int
    requests: int
    rows: int
    parts: tuple[Part, ...] = ()
    """The first few requests of a prefill slice. A decode round has none."""
    tokens: int = 0
    gap: float | None = None
    """The longest that its tokens ended."""
    missed: bool = False
    encoding: bool = False
    """Whether it encodes the image that its one part stands for."""


class Row(Struct, frozen=True):
    """A line in the list of requests."""

    status: RequestStatus
    first_token: float | None
    longest_gap: float | None
    ending: FinishReason | None = None


def span_of(sent: SentTask, start: float, end: float) -> Span:
    task = sent.task
    members = () if sent.is_round else islice(zip(sent.runs, task.groups, strict=True), _MAX_PARTS)
    parts = tuple(Part(request.generation.id, rows.start, rows.count) for (request, _), rows in members)
    row_count = sum(rows.count for rows in task.groups)
    return Span(
        start,
        end,
        task.first_layer,
        task.end_layer,
        len(task.groups),
        row_count,
        parts,
        encoding=task.encoding is not None,
    )


class Timeline:
    def __init__(self) -> None:
        self.recorded = 0
        """Spans so far. A page sends back the last count that it saw, and gets what is new."""
        self.ended: deque[Row] = deque(maxlen=MAX_ENDED)
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self._watched_until = -float("inf")

    def is_watched(self, now: float) -> bool:
        return now < self._watched_until

    def watch(self, now: float) -> None:
        if not self.is_watched(now):  # what is left has a hole after it
            self._spans.clear()
            self.ended.clear()
        self._watched_until = now + WATCH_SECONDS

    def add(self, span: Span) -> None:
        self._spans.append(span)
        self.recorded += 1

    def since(self, count: int) -> list[Span]:
        return list(islice(reversed(self._spans), max(0, self.recorded - count)))[::-1]
