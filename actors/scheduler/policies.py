"""How prompts and live streams share the device. A policy ranks tasks and sizes slices, nothing more."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.chunks import ChunkLimits
from tf_actor.actors.scheduler.queue import Rank
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_admin import MissCause
from tf_actor.protocol.settings import SchedulerSettings

_DEFAULT_INTERLEAVE_MS = 250.0

# These are shares of the bound. What they leave over absorbs wrong estimates and the way to the client.
_SLICE_SHARE = 0.3
_USABLE_SLACK = 0.65
_OVERLOADED_ROUND = 0.9
_DRAFTED_ROUND = 0.45

_LONGEST_LAYER = 0.8  # One layer may take this share of the prefill that fits between two rounds.
_PREFILL_SHARE_WHEN_OVERLOADED = 0.25
_OLDEST_PROMPT_SHARE = 0.2
_HEAD_START = 10  # A prompt that needs less than so many bounds overtakes at once.

_TASKS_IN_A_GAP = 3
_OVERRUN_FACTOR = 1.5
_OVERRUN_HALF_LIFE_SECONDS = 1.5
_LEAST_ALLOWANCE = 0.4  # Overruns never cut the prefill between two rounds below this share.


@dataclass(frozen=True)
class Streams:
    """The live streams, as the next decode round will find them."""

    round_seconds: float
    waited: float
    """The most overdue stream will have waited this long when the tasks in flight have run."""


class Policy(ABC):
    def __init__(self, settings: SchedulerSettings) -> None:
        self.name = settings.chosen_policy
        self.max_gap_ms, self.decode_share = settings.max_gap_ms, settings.decode_share

    @property
    def bound(self) -> float:
        return self.max_gap_ms / 1000

    def retune(self, max_gap_ms: float | None, decode_share: float | None) -> None:
        if max_gap_ms is not None:
            self.max_gap_ms = max_gap_ms
        if decode_share is not None:
            self.decode_share = decode_share

    @abstractmethod
    def round_due_in(self, streams: Streams) -> float:
        """Return how many seconds of prefill may still come before the next round."""

    def cause_of_miss(self, round_seconds: float) -> MissCause:
        return "policy"

    def rank(self, prompts: Sequence[Request], remaining: Callable[[Request], float]) -> list[Rank]:
        """Return one rank for each prompt. The lowest runs first."""
        return [request.seniority for request in prompts]

    def chunk_limits(self, streams: Streams | None) -> ChunkLimits:
        return ChunkLimits(math.inf, math.inf, math.inf)

    def slice_seconds(self, streams: Streams | None) -> float:
        return math.inf

    def drafted_round_seconds(self, streams: Streams) -> float:
        """Return how long drafts may make the next round."""
        return min(_DRAFTED_ROUND * self.bound, _USABLE_SLACK * self.bound - streams.waited)

    def note_result(self, estimate: float, seconds: float) -> None:  # noqa: B027
        """A task has run."""

    def note_round(self, seconds: float) -> None:  # noqa: B027
        """A round was sent."""

    def note_slice(  # noqa: B027
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], streaming: bool
    ) -> None:
        """A slice was sent for `served`, out of `prompts`."""


class Whole(Policy):
    """A prompt runs to its end while every stream waits."""

    def round_due_in(self, streams: Streams) -> float:
        return math.inf


class Interleave(Policy):
    """Chunks run whole, with a fixed time of decoding between them."""

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._turn = (settings.prefill_interleave_ms or _DEFAULT_INTERLEAVE_MS) / 1000
        self._decoded = 0.0

    def round_due_in(self, streams: Streams) -> float:
        has_turn = self._decoded == 0 or self._decoded + streams.round_seconds <= self._turn
        return -math.inf if has_turn else math.inf

    def note_round(self, seconds: float) -> None:
        self._decoded += seconds

    def note_slice(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], streaming: bool
    ) -> None:
        self._decoded = 0.0


class Deadline(Policy):
    """Slices fill the time that the bound and the streams' share leave.

    Callers share the prefill time evenly, and each one's shortest prompt goes first. A prompt that needs less
    than a head start is served ahead of its caller's turn, so it overtakes at once. The oldest prompt is owed
    a share of whatever overtakes it, so it never starves.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._owed_to_streams = 0.0
        self._owed_to_oldest = 0.0
        self._sliced_since_round = False
        self._overruns: deque[float] = deque(maxlen=_TASKS_IN_A_GAP)
        self._worst_overrun = 0.0
        """The tasks of one gap together have lately overrun their estimates by this much. It fades."""

    def _is_overloaded(self, round_seconds: float) -> bool:
        return round_seconds >= _OVERLOADED_ROUND * self.bound

    def _allowance(self, streams: Streams | None) -> float:
        """Return the seconds of prefill that fit between two rounds."""
        round_seconds = streams.round_seconds if streams else 0.0
        if not self._is_overloaded(round_seconds):
            return _USABLE_SLACK * (self.bound - round_seconds)
        return round_seconds * _PREFILL_SHARE_WHEN_OVERLOADED / (1 - _PREFILL_SHARE_WHEN_OVERLOADED)

    def _time_left(self, streams: Streams) -> float:
        """Return the time left for prefill before the next round. The margin grows on a machine that others disturb."""
        allowance = self._allowance(streams)
        if not self._is_overloaded(streams.round_seconds):
            safe = self.bound - streams.round_seconds - _OVERRUN_FACTOR * self._worst_overrun
            allowance = min(allowance, max(safe, _LEAST_ALLOWANCE * allowance))
        return allowance - streams.waited

    def note_result(self, estimate: float, seconds: float) -> None:
        self._overruns.append(seconds - estimate)
        faded = self._worst_overrun * 0.5 ** (seconds / _OVERRUN_HALF_LIFE_SECONDS)
        self._worst_overrun = max(faded, min(sum(self._overruns), self.bound))

    def round_due_in(self, streams: Streams) -> float:
        if self._owed_to_streams > 0:
            return -math.inf
        return self._time_left(streams) if self._sliced_since_round else math.inf  # Prompts never starve.

    def cause_of_miss(self, round_seconds: float) -> MissCause:
        return "decoding" if self._is_overloaded(round_seconds) else "late"

    def rank(self, prompts: Sequence[Request], remaining: Callable[[Request], float]) -> list[Rank]:
        favoured, head_start = self._favoured(prompts), _HEAD_START * self.bound

        def rank(request: Request) -> Rank:
            seconds = remaining(request)
            turn = request.caller.service + min(seconds, head_start)
            return request.generation.priority, request is not favoured, turn, seconds

        return list(map(rank, prompts))

    def _favoured(self, prompts: Sequence[Request]) -> Request | None:
        return _oldest(prompts) if self._owed_to_oldest > _SLICE_SHARE * self.bound else None

    def chunk_limits(self, streams: Streams | None) -> ChunkLimits:
        allowance = self._allowance(streams)
        return ChunkLimits(
            layer_seconds=min(allowance / 3, _SLICE_SHARE * self.bound / 2),
            longest_layer_seconds=_LONGEST_LAYER * allowance,
            shared_seconds=2 * self.bound,
        )

    def slice_seconds(self, streams: Streams | None) -> float:
        longest = _SLICE_SHARE * self.bound
        if streams is None:
            return longest
        # Stopping when the streams' share falls due keeps their gaps even, and so far from the bound.
        until_owed = -self._owed_to_streams / self._owed_per_second if self.decode_share else math.inf
        return min(longest, self._time_left(streams), until_owed)

    @property
    def _owed_per_second(self) -> float:
        return self.decode_share / (1 - self.decode_share)

    def note_round(self, seconds: float) -> None:
        # Decoding beyond the share is not held against later rounds.
        self._owed_to_streams = max(self._owed_to_streams - seconds, -seconds)
        self._sliced_since_round = False

    def note_slice(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], streaming: bool
    ) -> None:
        self._sliced_since_round = True
        if streaming:
            self._owed_to_streams += seconds * self._owed_per_second
        if self._favoured(prompts) not in served:  # What is owed does not use up its caller's turn.
            for request in served:
                request.caller.service += seconds / len(served)
        if _oldest(prompts) in served:
            self._owed_to_oldest = max(0.0, self._owed_to_oldest - seconds)
        else:
            self._owed_to_oldest += seconds * _OLDEST_PROMPT_SHARE / (1 - _OLDEST_PROMPT_SHARE)


def _oldest(prompts: Sequence[Request]) -> Request:
    return min(prompts, key=lambda request: request.seniority)


POLICIES: dict[str, type[Policy]] = {"deadline": Deadline, "interleave": Interleave, "whole": Whole}
