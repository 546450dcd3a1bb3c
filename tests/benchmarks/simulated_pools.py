"""Routing policies over simulated pools. Each replica is the real scheduler on a simulated device."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tf_actor.actors.router import policy
from tf_actor.actors.router.backends import CHECK_SECONDS
from tf_actor.actors.router.policy import Demand, Flight, Load
from tf_actor.actors.scheduler.capacity import capacity_of
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.timing import Timing
from tf_actor.actors.simulator.world import Client, World, make_generation
from tf_actor.protocol.messages.to_gateway import Finished
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

LONG_PROMPT_TOKENS = 4096
GAP_TARGET_SECONDS = 0.06
"""For a reply's mean gap. The longest is kept within the bound by each engine, whatever the routing."""

_BLOCK_TOKENS = 64
_LAYERS = 80


@dataclass(frozen=True)
class Pool:
    """Llama-3.3-70B on H100s, at 80% of their memory bandwidth and half of their bfloat16 arithmetic."""

    gpus: int
    context: int
    kv_tokens: int

    @property
    def timing(self) -> Timing:
        share = 1 / self.gpus
        return Timing(_LAYERS, 0.052 * share, 1, 2.8e-4 * share, 5.2e-9 * share, 1.2e-7 * share, jitter=0.1)


LONG, SHORT = Pool(4, 131_072, 480_000), Pool(2, 16_384, 56_000)


@dataclass(frozen=True)
class Arrival:
    time: float
    conversation: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def first_token_target(self) -> float:
        """A second, and twice what the whole prompt takes on an idle long pool."""
        timing = LONG.timing
        return 1 + 2 * self.prompt_tokens * (timing.per_row + self.prompt_tokens / 2 * timing.per_pair)

    def demand(self) -> Demand:
        keys = (b"%d %d" % (self.conversation, block) for block in range(self.prompt_tokens // _BLOCK_TOKENS))
        return Demand(self.prompt_tokens, self.reply_tokens, tuple(keys), _BLOCK_TOKENS)


def traffic(rng: random.Random, conversations_per_second: float, seconds: float) -> list[Arrival]:
    """Conversations of one to four turns. One in 25 begins with a document of 8,000 to 100,000 tokens."""
    arrivals, start = [], 0.0
    for conversation in itertools.count():
        time = start = start + rng.expovariate(conversations_per_second)
        if start > seconds:
            break
        tokens = int(8000 * 12.5 ** rng.random() if rng.random() < 0.04 else 100 * 40 ** rng.random())
        for _ in range(rng.randint(1, 4)):
            reply = rng.randint(50, 300)
            arrivals.append(Arrival(time, conversation, tokens, reply))
            time, tokens = time + rng.uniform(10, 25) + tokens / 5000, tokens + reply + rng.randint(20, 300)
    return sorted(
        (arrival for arrival in arrivals if arrival.time <= seconds), key=lambda arrival: arrival.time
    )


class Replica:
    def __init__(self, pool: Pool, seed: int) -> None:
        machine = Machine(_LAYERS, pool.kv_tokens // PAGE_TOKENS, pool.context)
        self.pool, self.world = (
            pool,
            World(SchedulerSettings(parallel=64, speculate=False), machine, pool.timing, seed=seed),
        )
        self.load = Load(capacity_of(self.world.scheduler, "simulated"))
        self._open: dict[Flight, Client] = {}
        self._reported_at = 0.0

    def catch_up(self, now: float) -> None:
        """The router learns what it would have by now: first tokens, ends, and a report at each check."""
        self.world.run_until(now)
        self.world.history = self.world.history[-1:]
        for flight, client in list(self._open.items()):
            if client.ending:
                self.load.end(flight)
                del self._open[flight]
            elif client.tokens:
                self.load.note_first_token(flight, now)
        if now - self._reported_at >= CHECK_SECONDS:
            self._reported_at = now
            self.load.note_report(capacity_of(self.world.scheduler, "simulated"), now)

    def send(self, name: str, arrival: Arrival) -> Client:
        salt = b"%d" % arrival.conversation
        client = self.world.submit(
            arrival.time, make_generation(name, [0] * arrival.prompt_tokens, arrival.reply_tokens, salt=salt)
        )
        self._open[self.load.start(arrival.demand(), arrival.time)] = client
        return client


Routing = Callable[[Sequence[Replica], Arrival, int], Replica]
"""Given the replicas in which a request fits, the request and its number."""


def _least_connections(replicas: Sequence[Replica], arrival: Arrival, number: int) -> Replica:
    first = number % len(replicas)  # ties take turns
    return min([*replicas[first:], *replicas[:first]], key=lambda replica: len(replica.load.flights))


def _by_threshold(tokens: int, replicas: Sequence[Replica], arrival: Arrival, number: int) -> Replica:
    pool = LONG if arrival.prompt_tokens > tokens else SHORT
    return _least_connections([replica for replica in replicas if replica.pool is pool], arrival, number)


def _predicted(replicas: Sequence[Replica], arrival: Arrival, number: int) -> Replica:
    by_load = {replica.load: replica for replica in replicas}
    chosen = policy.choose(by_load, arrival.demand(), arrival.time, LONG_PROMPT_TOKENS)
    assert chosen
    return by_load[chosen]


ROUTINGS: dict[str, Routing] = {
    "tf-actor": _predicted,
    "round-robin": lambda replicas, arrival, number: replicas[number % len(replicas)],
    "least connections": _least_connections,
    "threshold 1,024": partial(_by_threshold, 1024),
    "threshold 4,096": partial(_by_threshold, 4096),
}


def share_on_target(routing: Routing, pools: Sequence[Pool], arrivals: Sequence[Arrival]) -> float:
    """Of the requests, those that meet both their first-token and their gap target."""
    replicas = [Replica(pool, seed) for seed, pool in enumerate(pools)]
    clients = list(_send_all(routing, replicas, arrivals))
    for replica in replicas:
        replica.world.run()
    return sum(map(_is_on_target, arrivals, clients)) / len(arrivals)


def _send_all(routing: Routing, replicas: Sequence[Replica], arrivals: Sequence[Arrival]) -> Iterator[Client]:
    for number, arrival in enumerate(arrivals):
        for replica in replicas:
            replica.catch_up(arrival.time)
        fitting = [
            each for each in replicas if arrival.prompt_tokens + arrival.reply_tokens <= each.pool.context
        ]
        yield routing(fitting, arrival, number).send(str(number), arrival)


def _is_on_target(arrival: Arrival, client: Client) -> bool:
    if not isinstance(client.ending, Finished):
        return False
    first, last = client.arrivals[0], client.arrivals[-1]
    mean_gap = (last - first) / (len(client.arrivals) - 1)
    return first - arrival.time <= arrival.first_token_target and mean_gap <= GAP_TARGET_SECONDS
