"""The recent past, as the dashboard draws it. It is recorded only while a page keeps asking for it."""

from collections import deque
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.actors.monitor.listing import may_see
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.protocol.messages.to_admin import RequestStatus
from tf_actor.protocol.messages.to_gateway import FinishReason
from tf_actor.protocol.messages.to_worker import Encode, Round, Slice, streams_in
from tf_actor.protocol.steps import LAYER_STEPS

MAX_SPANS = 1024
MAX_ENDED = 5
WATCH_SECONDS = 10.0
"""Recording goes on this long after a page last asked."""

_MAX_PARTS = 8
_KEPT_ENDED = 256  # All keys share these, and a busy one should not soon push out another's.


class Part(Struct, frozen=True, gc=False):
    """One request's rows in a prefill slice."""

    id: str
    start: int
    count: int


class Span(Struct, frozen=True, omit_defaults=True):
    """A task on the workers. Times are the coordinator's, in seconds."""

    start: float
    end: float
    first_layer: float
    end_layer: float
    """A slice may start or stop inside a layer."""
    requests: int
    rows: int
    parts: tuple[Part, ...] | None = None
    """A prefill slice lists those of its first few requests that the viewer may see. A decode round has None."""
    tokens: int = 0
    gap: float | None = None
    """This is the longest gap that the task's tokens ended."""
    missed: bool = False
    encoding: bool = False
    """Whether it encodes the image that its one part stands for."""
    riders: int = 0
    """So many streams decoded along with a slice. They are not among its requests and rows."""


class Row(Struct, frozen=True):
    """A line in the list of requests."""

    status: RequestStatus
    first_token: float | None
    longest_gap: float | None
    ending: FinishReason | None = None
    missed: bool = False
    """Whether any of its gaps passed the bound that was then in force."""


class Record(Struct, frozen=True):
    """This adds to a span the caller of each of its parts."""

    span: Span
    callers: tuple[str, ...]

    def seen_by(self, viewer: str) -> Span:
        if not viewer or not self.span.parts:
            return self.span
        owned = zip(self.span.parts, self.callers, strict=True)
        return replace(self.span, parts=tuple(part for part, caller in owned if may_see(viewer, caller)))


def record_of(sent: SentTask, layers: int, start: float, end: float) -> Record:
    task, is_round = sent.task, isinstance(sent.task, Round)
    riders = 0 if is_round else streams_in(task)
    steps = task.steps if isinstance(task, Slice) else range(is_round * layers * LAYER_STEPS)
    groups = task.groups[riders:]
    members = [] if is_round else [*islice(zip(sent.runs[riders:], groups, strict=True), _MAX_PARTS)]
    parts = tuple(Part(request.generation.id, rows.start, rows.count) for (request, _), rows in members)
    first_layer, end_layer = (round(step / LAYER_STEPS, 2) for step in (steps.start, steps.stop))
    counts = len(groups), sum(rows.count for rows in groups)
    shown, encoding = None if is_round else parts, isinstance(task, Encode)
    span = Span(start, end, first_layer, end_layer, *counts, shown, encoding=encoding, riders=riders)
    return Record(span, tuple(request.generation.caller for (request, _), _ in members))


class Timeline:
    def __init__(self) -> None:
        self.recorded = 0
        """This counts the spans. A page sends back the last count that it saw, and gets what is new."""
        self._ended: deque[tuple[str, Row]] = deque(maxlen=_KEPT_ENDED)
        self._spans: deque[Record] = deque(maxlen=MAX_SPANS)
        self._watched_until = -float("inf")

    def is_watched(self, now: float) -> bool:
        return now < self._watched_until

    def watch(self, now: float) -> None:
        if not self.is_watched(now):  # What is left has a hole after it.
            self._spans.clear()
            self._ended.clear()
        self._watched_until = now + WATCH_SECONDS

    def add(self, record: Record, tokens: int, gap: float | None, missed: bool) -> None:
        self._spans.append(
            Record(replace(record.span, tokens=tokens, gap=gap, missed=missed), record.callers)
        )
        self.recorded += 1

    def add_ended(self, caller: str, row: Row) -> None:
        self._ended.append((caller, row))

    def since(self, count: int, viewer: str) -> list[Span]:
        newest_first = islice(reversed(self._spans), max(0, self.recorded - count))
        return [record.seen_by(viewer) for record in newest_first][::-1]

    def last_ended(self, viewer: str) -> list[Row]:
        """The latest comes first."""
        return [row for caller, row in reversed(self._ended) if may_see(viewer, caller)][:MAX_ENDED]
