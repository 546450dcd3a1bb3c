"""Measuring the gaps between a stream's tokens, and naming the cause of each that misses the bound."""

from collections import Counter

from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.policies import Policy
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_admin import MissCause
from tf_actor.protocol.messages.to_worker import Round


class Gaps:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.missed: Counter[MissCause] = Counter()

    def note_pause(self, request: Request) -> None:
        request.latency.last_token_at = None

    def note_wait_for_seat(self, request: Request, now: float) -> None:
        """Its reader has caught up, so any further wait is the server's doing."""
        request.latency.last_token_at = now

    def excuse(self, request: Request, cause: MissCause) -> None:
        request.latency.excuse = cause

    def note_tokens(self, request: Request, sent: SentTask, seconds: float, now: float) -> float | None:
        """Return the gap that they end, if any. Their task ran for `seconds`."""
        latency, gap = request.latency, None
        if latency.first_token is None:
            latency.first_token = now - request.arrived_at
        if latency.last_token_at is not None and (gap := now - latency.last_token_at):
            latency.longest_gap = max(gap, latency.longest_gap or 0.0)
            if gap > sent.bound:
                latency.has_missed = True
                round_seconds = seconds if isinstance(sent.task, Round) else 0.0
                self.missed[latency.excuse or self._policy.cause_of_miss(round_seconds)] += 1
        latency.last_token_at = None if request.paused else now
        if request.state == "decode":
            latency.excuse = None
        return gap
