"""How prompts and live streams share the device. A policy ranks tasks and sizes slices, nothing more."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.chunks import ChunkLimits
from tf_actor.actors.scheduler.cost import Amounts
from tf_actor.actors.scheduler.margin import Margin
from tf_actor.actors.scheduler.packing import Cycle
from tf_actor.actors.scheduler.queue import Rank
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.turns import Turns, by_arrival
from tf_actor.protocol.messages.to_admin import MissCause
from tf_actor.protocol.settings import GapSetting, SchedulerSettings

_DEFAULT_INTERLEAVE_MS = 250.0
_NARROWEST_AUTO, _WIDEST_AUTO = 0.1, 1.0
_PROMPT_SHARE_AUTO = 0.75

# These are shares of the reaction time.
_SLICE_SHARE = 0.3
_LAYER_SHARE = 0.15
_DRAFTED_ROUND = 0.45
_LEARNED_ROUND = 0.75

_OVERLOADED_ROUND = 0.9  # A round that takes this share of the bound leaves no useful time.
_PREFILL_SHARE_WHEN_OVERLOADED = 0.25
_LONGEST_STEP = 0.9  # One step may take this share of the time between two rounds.
_DRAFTING_SHARE = 0.5
_LEAST_SPARE = 0.3  # The margin leaves prompts at least this share of the time between two rounds.


def reaction_of(max_gap_ms: GapSetting) -> float:
    return _NARROWEST_AUTO if max_gap_ms == "auto" else max_gap_ms / 1000


@dataclass(frozen=True)
class Streams:
    """The live streams, as the next decode round will find them."""

    amounts: Amounts
    round_seconds: float
    waited: float = 0.0
    """The most overdue stream will have waited this long when the tasks in flight have run."""


class Policy(ABC):
    def __init__(self, settings: SchedulerSettings) -> None:
        self.name, self.margin = settings.chosen_policy, Margin()
        self.retune(settings.max_gap_ms, settings.decode_share)

    def retune(self, max_gap_ms: GapSetting | None, decode_share: float | None) -> None:
        if max_gap_ms is not None:
            self.max_gap_ms = max_gap_ms
            self.reaction = reaction_of(max_gap_ms)
            """A cancel or a newcomer is seen within so many seconds."""
            self.bound = self.reaction
            """This is the bound in force, which `auto` may widen."""
        if decode_share is not None:
            self.decode_share = decode_share

    @abstractmethod
    def round_due_in(self, streams: Streams) -> float:
        """Return how many seconds of prefill may still come before the next round."""

    def fit_bound(self, streams: Streams | None, lost: float = 0.0, step: float = 0.0) -> None:  # noqa: B027
        """Each round costs the prompts `lost` seconds, and their longest step takes `step`."""

    def cause_of_miss(self, round_seconds: float) -> MissCause:
        return "policy"

    def rank(self, prompts: Sequence[Request], remaining: Callable[[Request], float]) -> list[Rank]:
        """Return one rank for each prompt. The lowest runs first."""
        return by_arrival(prompts)

    def chunk_limits(self, streams: Streams | None) -> ChunkLimits:
        return ChunkLimits(math.inf, math.inf, math.inf)

    def slice_seconds(self, streams: Streams | None, kept: float = 0.0, step: float = 0.0) -> float:
        """`kept` seconds of the prefill before the next round are left for its ride. A step takes `step`."""
        return math.inf

    def ride_period(self, streams: Streams) -> float:
        """Return how long rounds that carry a chunk may take, if they follow each other. 0 means that none do."""
        return 0.0

    def ride_seconds(self, streams: Streams, step: float = 0.0) -> float:
        """Return how long the next round may take if it carries a chunk, whose next step takes `step`."""
        return 0.0

    @property
    def longest_in_flight(self) -> float:
        """A cancel or a newcomer may find this much work ahead of it."""
        return self._usable(self.reaction, None)

    @property
    def least_prompt_share(self) -> float:
        """The bound would widen rather than leave prompts less of the device."""
        return min(_PROMPT_SHARE_AUTO, 1 - self.decode_share) if self.max_gap_ms == "auto" else 0.0

    def drafted_round_seconds(self, streams: Streams) -> float:
        """Return how long drafts may make the next round."""
        return min(_DRAFTED_ROUND * self.reaction, self._usable(self.bound, streams) - streams.waited)

    def learned_round_seconds(self, streams: Streams) -> float:
        """The same with a learned drafter, under the bound that it would bring. Its round is alone in flight."""
        allowance = drafting_allowance(streams)
        longest = min(_LEARNED_ROUND * self.reaction, self.longest_in_flight)
        if self.max_gap_ms == "auto":
            longest = max(longest, streams.round_seconds + allowance)
        bound = self._bound_for(streams.round_seconds, 0.0, allowance)
        return min(longest, self._usable(bound, streams) - streams.waited)

    def _bound_for(self, round_seconds: float, lost: float, step: float) -> float:
        return self.bound

    def _usable(self, seconds: float, streams: Streams | None) -> float:
        return self.margin.usable(seconds, _round_seconds(streams) + self.reaction)

    def note_error(self, seconds: float, *, is_round: bool) -> None:  # noqa: B027
        """A task that shared the device between streams and prompts ran so much longer than its estimate."""

    def note_round(self, seconds: float, *, is_riding: bool = False) -> None:  # noqa: B027
        """A round was sent, which alone would take this long."""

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

    def note_round(self, seconds: float, *, is_riding: bool = False) -> None:
        self._decoded += seconds

    def note_slice(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], streaming: bool
    ) -> None:
        self._decoded = 0.0


class Deadline(Policy):
    """Prompts fill the time that the bound and the streams' share leave."""

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__(settings)
        self._turns = Turns()
        self._owed_to_streams = 0.0
        self._sliced_since_round = False

    def fit_bound(self, streams: Streams | None, lost: float = 0.0, step: float = 0.0) -> None:
        self.bound = self._bound_for(_round_seconds(streams), lost, step)

    def _bound_for(self, round_seconds: float, lost: float, step: float) -> float:
        """The last step before a round seldom ends just on time, so the bound has room for one more."""
        if self.max_gap_ms != "auto":
            return self.reaction
        period = max(round_seconds, lost / (1 - self.least_prompt_share)) + step
        if round_seconds > _WIDEST_AUTO:
            period = min(period, round_seconds + _overloaded_spare(round_seconds) + step)
        bound = max(_NARROWEST_AUTO, self.margin.padded(period, round_seconds + self.reaction))
        return bound if round_seconds > _WIDEST_AUTO else min(bound, _WIDEST_AUTO)

    def _spare(self, streams: Streams | None, bound: float) -> float:
        """Return the seconds of prefill that fit between two rounds."""
        round_seconds = _round_seconds(streams)
        if round_seconds >= _OVERLOADED_ROUND * bound:
            return _overloaded_spare(round_seconds)
        return max(self._usable(bound, streams) - round_seconds, _LEAST_SPARE * (bound - round_seconds))

    def _time_left(self, streams: Streams) -> float:
        return self._spare(streams, self.bound) - streams.waited

    def _until_owed(self, owed: float) -> float:
        """Return the seconds of prefill after which the streams' share falls due."""
        return -owed * (1 - self.decode_share) / self.decode_share if self.decode_share else math.inf

    def round_due_in(self, streams: Streams) -> float:
        if self._owed_to_streams > 0:
            return -math.inf
        return self._time_left(streams) if self._sliced_since_round else math.inf  # Prompts never starve.

    def cause_of_miss(self, round_seconds: float) -> MissCause:
        widest = _WIDEST_AUTO if self.max_gap_ms == "auto" else self.bound
        return "decoding" if round_seconds >= _OVERLOADED_ROUND * widest else "late"

    def rank(self, prompts: Sequence[Request], remaining: Callable[[Request], float]) -> list[Rank]:
        return self._turns.rank(prompts, remaining, self.reaction)

    def chunk_limits(self, streams: Streams | None) -> ChunkLimits:
        round_seconds = _round_seconds(streams)
        spare = self._spare(streams, self._bound_for(round_seconds, round_seconds, 0.0))
        is_bound_by_time = streams and self.max_gap_ms != "auto" and spare < self._until_owed(-round_seconds)
        return ChunkLimits(
            layer_seconds=min(spare / 4, _LAYER_SHARE * self.reaction),
            longest_step_seconds=_LONGEST_STEP * min(spare, self.longest_in_flight),
            shared_seconds=2 * self.reaction,
            cycle=Cycle(spare, round_seconds) if is_bound_by_time else None,
        )

    def slice_seconds(self, streams: Streams | None, kept: float = 0.0, step: float = 0.0) -> float:
        longest = _SLICE_SHARE * self.reaction
        if streams is None:
            return longest
        return min(longest, self._until_round(streams, step) - kept)

    def _until_round(self, streams: Streams, step: float) -> float:
        """Stopping as the streams' share falls due keeps their gaps even. The next gap gives back the last step."""
        return min(self._time_left(streams), self._until_owed(self._owed_to_streams) + step)

    def period(self, streams: Streams) -> float:
        """Return the usual time from one round to the next while a prompt waits."""
        return streams.round_seconds + min(
            self._spare(streams, self.bound), self._until_owed(-streams.round_seconds)
        )

    def ride_period(self, streams: Streams) -> float:
        return min(self.longest_in_flight, streams.round_seconds + self._until_owed(-streams.round_seconds))

    def ride_seconds(self, streams: Streams, step: float = 0.0) -> float:
        return min(self.longest_in_flight, streams.round_seconds + self._until_round(streams, step))

    def note_error(self, seconds: float, *, is_round: bool) -> None:
        self._owed_to_streams += (
            -seconds if is_round else seconds * self.decode_share / (1 - self.decode_share)
        )

    def note_round(self, seconds: float, *, is_riding: bool = False) -> None:
        # Decoding beyond the share is not held against later rounds.
        self._owed_to_streams = max(self._owed_to_streams - seconds, -seconds)
        self._sliced_since_round = is_riding

    def note_slice(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], streaming: bool
    ) -> None:
        self._sliced_since_round = True
        if streaming:
            self._owed_to_streams += seconds * self.decode_share / (1 - self.decode_share)
        self._turns.note_service(seconds, served, prompts, self.reaction)


def drafting_allowance(streams: Streams | None) -> float:
    """Return how much longer `auto` lets a learned drafter make a round that is slow in any case."""
    return _DRAFTING_SHARE * _round_seconds(streams)


def _round_seconds(streams: Streams | None) -> float:
    return streams.round_seconds if streams else 0.0


def _overloaded_spare(round_seconds: float) -> float:
    return round_seconds * _PREFILL_SHARE_WHEN_OVERLOADED / (1 - _PREFILL_SHARE_WHEN_OVERLOADED)


POLICIES: dict[str, type[Policy]] = {"deadline": Deadline, "interleave": Interleave, "whole": Whole}
