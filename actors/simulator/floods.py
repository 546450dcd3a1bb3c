"""One key floods the server, and other keys must hardly notice."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.fairness import SeatWatch
from tf_actor.actors.simulator.timing import Timing
from tf_actor.actors.simulator.violations import require
from tf_actor.actors.simulator.world import Client, World, make_generation
from tf_actor.protocol.messages.to_coordinator import Pause
from tf_actor.protocol.messages.to_worker import Slice, streams_in
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

Kind = Literal[
    "choices", "long replies", "short prompts", "long prompts", "pages", "queue", "stalled readers"
]
Disguise = Literal["none", "users", "relayed keys", "priority"]

_BOUND, _CONTEXT, _QUEUE = 0.1, 2048, 32
_SHORT_TOKENS, _LONG_TOKENS = 32, 1100
_LONGEST_WAIT = 8 * _BOUND
"""A short prompt takes a few bounds at most, and may find as much again ahead of it."""
_LEAST_PREFILL_SHARE = 0.45
_HEAD_START = 12 * _BOUND


@dataclass(frozen=True)
class _Shape:
    requests: int
    prompt_tokens: int
    max_tokens: int


_SHAPES: dict[Kind, _Shape] = {
    "choices": _Shape(16, 100, 1500),
    "long replies": _Shape(24, 20, 2000),
    "short prompts": _Shape(28, 300, 1),
    "long prompts": _Shape(12, 1050, 100),
    "pages": _Shape(16, 500, 1500),
    "queue": _Shape(80, 20, 2000),
    "stalled readers": _Shape(24, 20, 2000),
}


def run_flood(seed: int) -> Counter[str]:
    """Raises Violation if a rule is broken. Returns what the run exercised."""
    rng = random.Random(seed)
    kind, disguise = rng.choice(get_args(Kind)), rng.choice(get_args(Disguise))
    world = _make_world(rng, pages=100 if kind == "pages" else 1000)
    world.after_event = SeatWatch(world)
    start = rng.uniform(5, 20) * _BOUND
    _flood(world, kind, disguise, start)
    if rng.random() < 0.6:
        _check_wait(world, _send(world, start, "short", _SHORT_TOKENS))
    else:
        _check_prefill_share(world, _send(world, start, "long", _LONG_TOKENS))
    return Counter({f"floods: {kind}": 1, "pauses": world.scheduler.stats().pauses})


def _make_world(rng: random.Random, pages: int) -> World:
    settings = SchedulerSettings(
        max_gap_ms=1000 * _BOUND,
        parallel=rng.choice([2, 4, 16]),
        max_queue=_QUEUE,
        prefix_cache=rng.random() < 0.8,
    )
    per_row = _BOUND * rng.uniform(0.012, 0.02)
    timing = Timing(12, _BOUND * rng.choice([0.02, 0.15]), 1, per_row, per_row / 5000, jitter=0.1)
    return World(
        settings, Machine(12, pages, min(_CONTEXT, pages * PAGE_TOKENS)), timing, seed=rng.getrandbits(30)
    )


def _flood(world: World, kind: Kind, disguise: Disguise, stall_by: float) -> None:
    shape = _SHAPES[kind]
    for index in range(shape.requests):
        generation = make_generation(
            f"flood {index}",
            [0] * shape.prompt_tokens,
            shape.max_tokens,
            caller=f"flooder/{index}" if disguise == "relayed keys" else "flooder",
            user=str(index) if disguise == "users" else "",
            priority=-1 if disguise == "priority" else 0,
            salt=b"" if kind == "choices" else b"%d" % index,
        )
        world.submit(0.0, generation)
        if kind == "stalled readers":
            world.at(stall_by * (index + 1) / (shape.requests + 1), Pause(generation.id, paused=True))


def _send(world: World, time: float, name: str, prompt_tokens: int) -> Client:
    """Run until its second token, so that it has surely had a seat."""
    client = world.submit(time, make_generation(name, [1] * prompt_tokens, 8, caller=name))
    world.run(until=lambda: len(client.tokens) > 1 or client.ending or world.now > time + 200 * _BOUND)
    return client


def _check_wait(world: World, short: Client) -> None:
    is_served = len(short.tokens) > 1
    require(is_served and short.arrivals[0] - short.sent_at <= _LONGEST_WAIT, "a newcomer's wait is bounded")
    require(short.gaps[0] <= 2 * _BOUND, "a prompt waits for a seat before its first token")


def _check_prefill_share(world: World, long: Client) -> None:
    """It counts rows, and the flood's lie no deeper. Short prompts may have a head start."""
    require(
        long.admissions and long.admissions[0] - long.sent_at <= _LONGEST_WAIT, "a newcomer's wait is bounded"
    )
    own = total = 0.0
    for ran in world.history:
        if isinstance(ran.task, Slice) and ran.start >= long.sent_at:
            riders = streams_in(ran.task)
            rows = {name: group.count for name, group in zip(ran.names, ran.task.groups, strict=True)}
            seconds = (ran.end - ran.start) / sum(rows.values())
            own += seconds * rows.get(long.generation.id, 0)
            total += seconds * sum(list(rows.values())[riders:])
    require(
        long.tokens and own >= _LEAST_PREFILL_SHARE * (total - _HEAD_START), "keys share the prefill time"
    )
