"""Turning each step of the scheduler into measurements. This runs for every token, so it does little."""

from dataclasses import dataclass

from tf_actor.actors.monitor.listing import status_of
from tf_actor.actors.monitor.metrics import Metrics
from tf_actor.actors.monitor.timeline import Row, Span, Timeline, record_of
from tf_actor.actors.scheduler.core import Commands, Crash, Event, Scheduler
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_coordinator import Pause, TaskDone
from tf_actor.protocol.messages.to_gateway import (
    Accepted,
    Finished,
    FinishReason,
    GenerationEvent,
    Refused,
    Token,
)


@dataclass(slots=True)
class _Track:
    request: Request
    first_token: float | None = None
    last_token_at: float | None = None
    """None across a pause, which is the reader's doing and no gap."""
    longest_gap: float | None = None


@dataclass(slots=True)
class Totals:
    """What the dashboard shows beside the scheduler's own figures."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    restarts: int = 0
    last_first_token: float | None = None
    last_cancel_delay: float | None = None


class Observer:
    def __init__(self, metrics: Metrics, timeline: Timeline) -> None:
        self._metrics, self._timeline = metrics, timeline
        self.scheduler: Scheduler | None = None
        self.trouble = ""
        """Why requests are not served, if they are not."""
        self.totals = Totals()
        self._tracks: dict[str, _Track] = {}
        self._in_flight: tuple[SentTask, ...] = ()
        """As the last step left it."""
        self._busy_since = 0.0
        self._cancels: dict[int, list[float]] = {}
        """The times of the cancels that wait for each task in flight."""

    def note_refusal(self, refusal: Refused) -> None:
        self._metrics.refused.labels(refusal.reason).inc()

    def note_step(self, scheduler: Scheduler, event: Event, commands: Commands, now: float) -> None:
        """The scheduler has just answered `event` with `commands`."""
        self.scheduler = scheduler
        before, self._in_flight = self._in_flight, tuple(scheduler.in_flight)
        tokens, gap = self._note_messages(scheduler, commands.to_gateway, now)
        match event:
            case TaskDone():
                self._note_result(before[0], event, now)
                if self._timeline.is_watched(now):
                    start = max(self._busy_since, now - event.seconds)
                    missed = gap is not None and gap > scheduler.policy.bound
                    self._timeline.add(record_of(before[0], start, now, tokens, gap, missed))
            case Pause(request_id) if request_id in self._tracks:
                self._tracks[request_id].last_token_at = None
            case Crash():
                self._metrics.restarts.inc()
                self.totals.restarts += 1
                for sent in before:
                    self._end_cancels(sent, now)
        if not before or isinstance(event, TaskDone):
            self._busy_since = now

    def row(self, request: Request, now: float, ending: FinishReason | None = None) -> Row:
        track = self._tracks[request.generation.id]
        return Row(status_of(request, now), track.first_token, track.longest_gap, ending)

    def running_span(self, now: float, viewer: str) -> Span | None:
        """The task that the workers are on, so far."""
        return (
            record_of(self._in_flight[0], self._busy_since, now).seen_by(viewer) if self._in_flight else None
        )

    def _note_messages(
        self, scheduler: Scheduler, messages: list[GenerationEvent], now: float
    ) -> tuple[int, float | None]:
        """Returns the number of tokens, and the longest gap that they end."""
        tokens, gaps = 0, []
        for message in messages:
            if isinstance(message, Token):
                tokens += 1
                if gap := self._note_token(self._tracks[message.id], now):
                    gaps.append(gap)
            elif isinstance(message, Accepted):
                self._tracks[message.id] = _Track(scheduler.requests[message.id])
                self._metrics.accepted.inc()
            elif isinstance(message, Finished):
                self._note_end(message, now)
            elif isinstance(message, Refused):
                self.note_refusal(message)
        if tokens:
            self._metrics.generated.inc(tokens)
        return tokens, max(gaps, default=None)

    def _note_token(self, track: _Track, now: float) -> float | None:
        if track.first_token is None:
            self._note_first_token(track, now)
        previous, track.last_token_at = track.last_token_at, None if track.request.paused else now
        if previous is None or previous == now:  # tokens that come together end one gap
            return None
        gap = now - previous
        self._metrics.gap.observe(gap)
        track.longest_gap = max(gap, track.longest_gap or 0.0)
        return gap

    def _note_first_token(self, track: _Track, now: float) -> None:
        request = track.request
        self.totals.last_first_token = track.first_token = now - request.arrived_at
        self.totals.prompt_tokens += request.generation.prompt_length
        self.totals.cached_tokens += request.cached
        self._metrics.first_token.observe(track.first_token)
        self._metrics.cache_queries.inc(request.generation.prompt_length)
        self._metrics.cache_hits.inc(request.cached)

    def _note_end(self, ending: Finished, now: float) -> None:
        request = self._tracks[ending.id].request
        self._metrics.finished.labels(ending.reason).inc()
        if self._timeline.is_watched(now):
            self._timeline.add_ended(request.generation.caller, self.row(request, now, ending.reason))
        del self._tracks[ending.id]
        if ending.reason != "cancelled":
            return
        holding = [sent for sent in self._in_flight if any(member is request for member, _ in sent.runs)]
        if holding:
            self._cancels.setdefault(holding[-1].task.id, []).append(now)
        else:
            self._note_cancel_delay(0.0)

    def _note_result(self, sent: SentTask, result: TaskDone, now: float) -> None:
        self._end_cancels(sent, now)
        if result.tokens and not sent.is_round:  # only a slice that reaches the last layer has an entry
            self._metrics.prefilled.inc(sum(rows.count for rows in sent.task.groups))

    def _end_cancels(self, sent: SentTask, now: float) -> None:
        for cancelled_at in self._cancels.pop(sent.task.id, ()):
            self._note_cancel_delay(now - cancelled_at)

    def _note_cancel_delay(self, seconds: float) -> None:
        self.totals.last_cancel_delay = seconds
        self._metrics.cancel_delay.observe(seconds)
