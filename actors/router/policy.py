"""Where a request goes. Like the scheduler, this has no clock or socket: time comes in with each call.

A backend's cost is the wait for the request's first token, plus the time that it takes from the requests
already there, plus the time that their prompts will take from its own stream. The cheapest wins.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.messages.relay import Capacity

_USUAL_REPLY_TOKENS = 256
_KEPT_PREFIX_BLOCKS = 1 << 16  # for each backend, whatever its KV cache holds
_SHARE_OF_AN_OVERTAKEN_PROMPT = 0.25
_SLOWDOWN_PER_STREAM = 0.03
_WEIGHT_OF_STREAMS = 0.25  # they only slow down, whereas a prompt that waits shows nothing
_WEIGHT_OF_RISK = 3.0  # a stream beside a long prompt takes four times as long
_PREFILL_MEMORY_SECONDS = 30.0
_LEAST_TOKENS_TO_TIME = 256
_LEARNING_RATE = 0.3


class Demand(Struct, frozen=True):
    """What a request asks of a backend."""

    prompt_tokens: int
    max_tokens: int | None = None
    prefix_keys: tuple[bytes, ...] = ()
    """There is one for each block of the prompt, and it covers all blocks before it too."""
    block_tokens: float = 0.0

    @property
    def reply_tokens(self) -> int:
        return min(self.max_tokens or _USUAL_REPLY_TOKENS, _USUAL_REPLY_TOKENS)


@dataclass(eq=False)
class Flight:
    """A request on a backend."""

    demand: Demand
    sent_at: float
    cached_tokens: int
    seconds: float
    """The prefill is predicted to take this long."""
    remaining: float
    was_alone: bool


class _Prefixes:
    """The blocks that one of a backend's caches should have. Like it, this forgets a prompt's end before its start."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[bytes, float] = OrderedDict()
        self._tokens = 0.0

    def tokens_of(self, demand: Demand) -> int:
        keys = demand.prefix_keys
        held = next((at for at, key in enumerate(keys) if key not in self._blocks), len(keys))
        return int(held * demand.block_tokens)

    def remember(self, demand: Demand, most_tokens: int) -> None:
        for key in reversed(demand.prefix_keys if most_tokens else ()):
            self._tokens += demand.block_tokens - self._blocks.pop(key, 0.0)
            self._blocks[key] = demand.block_tokens
        while self._blocks and (self._tokens > most_tokens or len(self._blocks) > _KEPT_PREFIX_BLOCKS):
            self._tokens -= self._blocks.popitem(last=False)[1]


class Load:
    """What the router believes of one backend: its last report, and what has been sent to it."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.flights: set[Flight] = set()
        self._prefilling: list[Flight] = []
        self._tokens_held = 0
        self._on_device, self._stored = _Prefixes(), _Prefixes()
        self._time = 0.0
        self.long_prompt_share = 0.0
        """It has spent this share of the recent past on long prompts."""
        # What the report showed beyond the router's own requests.
        self._other_requests = self._other_streams = 0
        self._other_seconds = 0.0

    @property
    def streams(self) -> int:
        return len(self.flights) - len(self._prefilling) + self._other_streams

    def note_report(self, capacity: Capacity, now: float) -> None:
        self._advance(now)
        self.capacity = capacity
        self._other_requests = max(0, capacity.requests - len(self.flights))
        self._other_streams = min(capacity.streams, self._other_requests)
        self._other_seconds = max(
            0.0, capacity.backlog_seconds - sum(each.remaining for each in self._prefilling)
        )

    def forget_prefixes(self) -> None:
        """It has come back, and only a disk keeps anything through that."""
        self._on_device = _Prefixes()
        if not self.capacity.outlives_restarts:
            self._stored = _Prefixes()

    def cached_tokens(self, demand: Demand) -> int:
        """These need no prefill. Some may need a restore."""
        is_worth_it = self.capacity.restore_seconds < self._token_seconds(demand, cached=0)
        return max(self._on_device.tokens_of(demand), self._stored.tokens_of(demand) if is_worth_it else 0)

    def start(self, demand: Demand, now: float) -> Flight:
        self._advance(now)
        cached = self.cached_tokens(demand)
        seconds = self._prefill_seconds(demand, cached)
        flight = Flight(demand, now, cached, seconds, seconds, was_alone=not self.flights)
        self.long_prompt_share += (
            seconds / _PREFILL_MEMORY_SECONDS * (seconds > demand.reply_tokens * self.capacity.round_seconds)
        )
        self.flights.add(flight)
        self._prefilling.append(flight)
        self._tokens_held += demand.prompt_tokens + demand.reply_tokens
        self._on_device.remember(demand, self.capacity.kv_tokens)
        self._stored.remember(demand, self.capacity.stored_tokens)
        return flight

    def note_first_token(self, flight: Flight, now: float) -> None:
        """A backend that does not report its speed is timed whenever it has one prompt to itself."""
        self._end_prefill(flight)
        is_telling = (
            flight.was_alone and flight.demand.prompt_tokens - flight.cached_tokens >= _LEAST_TOKENS_TO_TIME
        )
        if is_telling and not self.capacity.fingerprint and now > flight.sent_at:
            factor = ((now - flight.sent_at) / flight.seconds) ** _LEARNING_RATE
            self.capacity = replace(self.capacity, row_seconds=self.capacity.row_seconds * factor)

    def end(self, flight: Flight) -> None:
        self._end_prefill(flight)
        self.flights.remove(flight)
        self._tokens_held -= flight.demand.prompt_tokens + flight.demand.reply_tokens

    def cost(self, demand: Demand, now: float, risk: float = 0.0) -> float:
        """Returns seconds. `risk` is the share of its time that long prompts are expected to take."""
        self._advance(now)
        capacity, own = self.capacity, self._prefill_seconds(demand, self.cached_tokens(demand))
        works = [self._other_seconds, *(flight.remaining for flight in self._prefilling)]
        longer = [work for work in works if work > own] if capacity.prefill_share else []
        ahead = sum(works) - sum(longer) + bool(longer) * own * _SHARE_OF_AN_OVERTAKEN_PROMPT
        wait = self._wait_for_room(demand, own) + (ahead + own) / self._prefill_share

        reply = demand.reply_tokens * capacity.round_seconds
        slowed_reply = reply / max(1 - capacity.prefill_share, 0.01) if capacity.prefill_share else math.inf
        taken_from_others = _WEIGHT_OF_STREAMS * min(own, slowed_reply) * self.streams + own * len(longer)
        taken_from_itself = min(sum(longer), slowed_reply - reply) + _WEIGHT_OF_RISK * risk * reply
        crowding = _SLOWDOWN_PER_STREAM * reply * (len(self.flights) + self._other_requests)
        return wait + taken_from_others + taken_from_itself + crowding

    @property
    def _prefill_share(self) -> float:
        return (self.capacity.prefill_share or 1.0) if self.streams else 1.0

    def _token_seconds(self, demand: Demand, cached: int) -> float:
        """Return the mean time to compute one of the tokens after those that are cached."""
        return self.capacity.row_seconds + (demand.prompt_tokens + cached) / 2 * self.capacity.pair_seconds

    def _prefill_seconds(self, demand: Demand, cached: int) -> float:
        seconds = max(1, demand.prompt_tokens - cached) * self._token_seconds(demand, cached)
        if self.capacity.restore_seconds:
            seconds += self.capacity.restore_seconds * (cached - self._on_device.tokens_of(demand))
        return seconds

    def _wait_for_room(self, demand: Demand, own_seconds: float) -> float:
        """If it would overfill the slots or the KV cache, that share of the work there must end first."""
        capacity = self.capacity
        # A longer prompt takes its slot only after this one has.
        longer = sum(flight.remaining > own_seconds for flight in self._prefilling)
        overtaken = longer if capacity.prefill_share else 0
        requests = len(self.flights) - overtaken + self._other_requests + 1
        held = max(self._tokens_held, capacity.kv_tokens_in_use)
        tokens = held + demand.prompt_tokens - (self._on_device.tokens_of(demand) if held else 0)
        excess = max(requests / capacity.slots, tokens / capacity.kv_tokens) - 1
        backlog = self._other_seconds + sum(flight.remaining for flight in self._prefilling)
        return max(0.0, excess) * (backlog + _USUAL_REPLY_TOKENS * capacity.round_seconds)

    def _advance(self, now: float) -> None:
        """Spend the time since the last call on the prompts, the shortest first."""
        self.long_prompt_share *= math.exp((self._time - now) / _PREFILL_MEMORY_SECONDS)
        budget, self._time = (now - self._time) * self._prefill_share, now
        for flight in sorted(self._prefilling, key=lambda flight: flight.remaining):
            spent = min(budget, flight.remaining)
            flight.remaining, budget = flight.remaining - spent, budget - spent
        self._prefilling = [flight for flight in self._prefilling if flight.remaining > 0]
        self._other_seconds = max(0.0, self._other_seconds - budget)

    def _end_prefill(self, flight: Flight) -> None:
        if flight in self._prefilling:
            self._prefilling.remove(flight)


def choose(
    loads: Iterable[Load], demand: Demand, now: float, long_prompt_tokens: int, longest: int = 0
) -> Load | None:
    """Returns None if it can go nowhere. The long pool has the `longest` context, or the longest among `loads`."""
    fitting = [load for load in loads if demand.prompt_tokens < load.capacity.context]
    if not fitting:
        return None
    longest = max(longest, *(load.capacity.context for load in fitting))
    wanted = min(
        max(load.capacity.context for load in fitting),
        demand.prompt_tokens + (demand.max_tokens or demand.reply_tokens),
    )

    def is_allowed(load: Load) -> bool:
        is_long = demand.prompt_tokens - load.cached_tokens(demand) > long_prompt_tokens
        disturbs_short_pool = (
            is_long and load.capacity.context < longest and bool(load.flights or load.streams)
        )
        return load.capacity.context >= wanted and not disturbs_short_pool

    # Long prompts go to any of the long pool, so what its members have had of them is what each must expect.
    shares = [load.long_prompt_share for load in fitting if load.capacity.context == longest]
    risk = min(1.0, fmean(shares or [0]))
    costs = {
        load: load.cost(demand, now, risk if load.capacity.context == longest else 0.0)
        for load in filter(is_allowed, fitting)
    }
    return min(costs, key=costs.__getitem__, default=None)
