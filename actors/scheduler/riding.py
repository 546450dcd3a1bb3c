"""When a decode round should ride with a chunk, so that the weights are read once for both.

A dense model does best with a small chunk that goes through all the layers in each round. A model with experts needs
a large chunk, which the round accompanies for a few steps. The cost model chooses.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from tf_actor.actors.scheduler.chunks import Chunk, Chunks, largest, next_rows, past_empty_steps
from tf_actor.actors.scheduler.cost import WEIGHT_TERMS, CostModel, Costs
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.policies import Policy, Streams
from tf_actor.protocol.messages.to_worker import Rows

_LEAST_SAVING = 0.02  # A ride has no drafts, so it must save this share of a round.
_FORGETTING_SECONDS = 3.0
_SPEED_CHANGE, _TELLING_SECONDS = 1.5, 0.02
_TILE_ROWS, _TILED_FROM = 64, 256


class Ride(NamedTuple):
    chunk: Chunk
    end_step: int
    seconds: float
    cost: CostModel


class Riding:
    def __init__(self, chunks: Chunks, policy: Policy, costs: Costs, max_rows: int) -> None:
        self._chunks, self._machine, self._policy, self._max_rows = chunks, chunks.machine, policy, max_rows
        self._factors = costs.whole_ride_factor, costs.part_ride_factor
        # Each kind of ride learns its own rates, so that one that is slower than predicted is given up.
        self._whole, self._part = (costs.slices.scaled(factor, WEIGHT_TERMS) for factor in self._factors)

    def note_slice(self, seconds: float) -> None:
        """While plain slices run, what rides have learnt grows stale, until they are worth another try."""
        for cost, factor in zip((self._whole, self._part), self._factors, strict=True):
            expected = self._chunks.cost.scaled(factor, WEIGHT_TERMS)
            cost.approach(expected, min(1.0, seconds / _FORGETTING_SECONDS))

    def note_speed(self, sent: SentTask, seconds: float) -> None:
        """A task far from its estimate shows a change in the device's speed, which the other kinds learn too.

        Short tasks are left out, since a moment's delay makes them many times as long.
        """
        ratio, is_long = seconds / sent.task.expected_seconds, sent.task.expected_seconds >= _TELLING_SECONDS
        if is_long and not 1 / _SPEED_CHANGE < ratio < _SPEED_CHANGE:
            for cost in (self._chunks.cost, self._whole, self._part):
                if cost is not sent.cost:
                    cost.correct(sent.work, ratio * cost.seconds(sent.work))

    def _whole_seconds(self, groups: Collection[Rows], streams: Streams) -> float:
        return self._whole.seconds(self._machine.slice_work(groups, self._machine.steps, streams.amounts))

    def _part_seconds(self, groups: Collection[Rows], steps: range, streams: Streams) -> float:
        return self._part.seconds(self._machine.slice_work(groups, steps, streams.amounts))

    def _room(self, streams: Streams) -> int:
        return self._max_rows - int(streams.amounts.rows)

    def _may_ride(self, groups: Collection[Rows], streams: Streams) -> bool:
        """Scored rows take all the room for outputs."""
        has_time = self._policy.ride_period(streams) > streams.round_seconds
        return has_time and not any(rows.scored for rows in groups)

    def saving(self, groups: Collection[Rows], streams: Streams) -> float:
        """Return the seconds by which a round costs these rows less if it rides as far as it may."""
        if not self._may_ride(groups, streams) or sum(rows.count for rows in groups) > self._room(streams):
            return 0.0
        every = self._machine.steps
        bare, whole = self._part_seconds((), range(0), streams), self._part_seconds(groups, every, streams)
        spare = self._policy.ride_period(streams) - bare
        if spare <= 0:
            return 0.0
        share = spare / max(spare, whole - bare)
        saved = streams.round_seconds - bare + share * (self._chunks.seconds(groups, every) - (whole - bare))
        return saved if saved > _LEAST_SAVING * streams.round_seconds else 0.0

    def rows_a_ride(self, rows_of: Callable[[int], Rows], most: int, streams: Streams, seconds: float) -> int:
        """Return how many rows can pass all the layers in one ride of this length."""

        def taken(count: int) -> float:
            return self._whole_seconds([rows_of(count)], streams)

        count = largest(max(0, min(most, self._room(streams))), taken, seconds)
        total = count + int(streams.amounts.rows)
        # A GPU takes rows in tiles, and a part of a tile costs as much as a whole one.
        return max(0, count - total % _TILE_ROWS) if count < most and total > _TILED_FROM else count

    def share_in_small_chunks(self, rows_of: Callable[[int], Rows], large: int, streams: Streams) -> float:
        """Return the share of their speed alone that prompts keep in one ride after another.

        It is 0 if chunks of `large` rows do better, or if the bound would rather widen.
        """
        period, every = self._policy.ride_period(streams), self._machine.steps
        if not (small := self.rows_a_ride(rows_of, large, streams, period)):
            return 0.0
        row_seconds = self._chunks.seconds([rows_of(large)], every) / large
        share = small * row_seconds / self._whole_seconds([rows_of(small)], streams)
        otherwise = 1 - (streams.round_seconds - self.saving([rows_of(large)], streams)) / period
        return share if share >= max(otherwise, self._policy.least_prompt_share) else 0.0

    def recut(self, chunk: Chunk, streams: Streams) -> Chunk | None:
        """Fit a chunk that has not started to the round. None means that it should wait for the one after."""
        if chunk.next_step or not self._may_ride(chunk.members.values(), streams):
            return chunk
        members = list(chunk.members.items())

        def taken(count: int) -> float:
            ride = self.whole_ride(Chunk(dict(members[:count])), streams)
            return ride.seconds if ride else math.inf

        if fitting := largest(len(members), taken, self._policy.ride_seconds(streams)):
            return Chunk(dict(members[:fitting]))
        request, rows = members[0]
        rows_of, room = partial(next_rows, request), self._room(streams)
        if self.share_in_small_chunks(rows_of, rows.count, streams):
            if count := self.rows_a_ride(rows_of, rows.count, streams, self._policy.ride_seconds(streams)):
                return Chunk({request: rows_of(count)})
            return None if self._policy.round_due_in(streams) < math.inf else chunk
        if rows.count > room > rows.count / 2 and self.saving([rows_of(room)], streams):
            return Chunk({request: rows_of(room)})
        return chunk

    def whole_ride(self, chunk: Chunk, streams: Streams) -> Ride | None:
        """Return a ride through all the layers, if the chunk has not started and the next round has the time."""
        groups = chunk.members.values()
        if chunk.next_step or chunk.rows > self._room(streams) or not self._may_ride(groups, streams):
            return None
        seconds = self._whole_seconds(groups, streams)
        ride = Ride(chunk, len(self._machine.steps), seconds, self._whole)
        return ride if seconds <= self._policy.ride_seconds(streams) else None

    def best(self, chunk: Chunk, streams: Streams, step_seconds: float) -> Ride | None:
        """Return the longest ride that the next round has time for, if it saves any."""
        first, groups = chunk.next_step, chunk.members.values()

        def taken(count: int) -> float:
            return self._part_seconds(groups, range(first, first + count), streams)

        limit = self._policy.ride_seconds(streams, step_seconds)
        if not (count := largest(len(self._machine.steps) - first, taken, limit)):
            return None
        ride = Ride(chunk, past_empty_steps(chunk, first + count), taken(count), self._part)
        alone = self._chunks.seconds(groups, range(first, ride.end_step), may_finish=True)
        return (
            ride
            if streams.round_seconds + alone - ride.seconds > _LEAST_SAVING * streams.round_seconds
            else None
        )
