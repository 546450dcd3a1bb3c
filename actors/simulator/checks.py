"""The rules that every simulated run must keep."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence

from tf_actor.actors.scheduler.core import Scheduler
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.memory.pool import GONE
from tf_actor.actors.simulator.contents import Contents, require, solo_run, solo_scores
from tf_actor.actors.simulator.world import Client, Ran, World
from tf_actor.protocol.messages.to_gateway import Finished
from tf_actor.protocol.settings import SchedulerSettings

_COMFORTABLE_ROUND = 0.5
"""Once a round takes this share of the bound, the noise in its own time can use up the scheduler's margin."""


def check_pages(scheduler: Scheduler) -> None:
    """Each page is free, cached, or held by exactly the requests whose tables name it."""
    for group in scheduler.memory.groups:
        require(set(group.tables) <= set(scheduler.requests.values()), "pages are conserved")
        pool, tables = group.pool, [*(table.pages for table in group.tables.values()), *group.releasing]
        held = Counter(page for table in tables for page in table if page != GONE)
        require(
            sorted([*held, *pool.free, *pool.idle]) == list(range(len(pool.holders))), "pages are conserved"
        )
        require(all(pool.holders[page] == count for page, count in held.items()), "holders are counted")


def check_limits(world: World, memory: Contents, settings: SchedulerSettings) -> None:
    parked = sum(rows.count for rows, _ in memory.parked.values())
    require(parked <= settings.parked_rows, "parked rows stay within their budget")
    prefills = [request for request in world.scheduler.requests.values() if request.state == "prefill"]
    most = settings.max_num_partial_prefills or settings.parallel
    require(len(prefills) <= most, "prefills stay within their limit")
    long = sum(request.place.size == "long" for request in prefills)
    require(long <= (settings.max_long_partial_prefills or long), "long prefills stay within their limit")
    if world.history:
        rows = sum(group.count for group in world.history[-1].task.groups)
        require(rows <= settings.max_num_batched_tokens, "a task's rows stay within their limit")


def check_endings(world: World, memory: Contents, machine: Machine) -> None:
    require(all(client.ending for client in world.clients.values()), "everything finishes")
    require(not memory.parked, "parked rows are released")
    require(world.scheduler.stats().pages_in_use == 0, "pages are conserved")
    for client in world.clients.values():
        if isinstance(client.ending, Finished):
            solo = solo_run(client.generation, machine.layers, len(machine.state_groups))
            expected = solo if client.ending.reason in ("stop", "length") else solo[: len(client.tokens)]
            is_poison = world.poison and world.poison[0] == client.generation.id
            require(
                client.ending.reason != "error" or is_poison, "only a request that kills the workers fails"
            )
            require(client.tokens == expected, "tokens equal a solo run")
            scores = solo_scores(client.generation, machine.layers, len(machine.state_groups))
            expected = scores if client.tokens else scores[: len(client.scores)]
            require(client.scores == expected, "each prompt token is scored once")


def check_timing(world: World, paused: Collection[str]) -> None:
    """Check the deadline policy's promises, less the exceptions that it states."""
    bound = world.scheduler.policy.bound
    missed = 0
    for name, client in world.clients.items():
        if name in paused:
            continue
        for earlier, later in itertools.pairwise(client.arrivals):
            if later - earlier > bound:
                missed += 1
                excused = _was_evicted(client, earlier, later)
                require(excused or later - earlier <= _allowed(world, earlier, later), "the gap holds")
        if (lingered := client.worked_until - client.ended_at) > bound:
            require(lingered <= _allowed(world, client.ended_at, client.worked_until), "a cancel is prompt")
    require(paused or sum(world.scheduler.stats().missed_gaps.values()) == missed, "missed gaps are counted")


def _was_evicted(client: Client, earlier: float, later: float) -> bool:
    return any(earlier <= time <= later for time in client.admissions[1:])


def _allowed(world: World, start: float, end: float) -> float:
    """Return the bound, stretched by replies that came late and by rounds that are themselves too long."""
    bound, tasks = world.scheduler.policy.bound, _tasks_around(world.history, start, end)
    lateness = sum(ran.answered_at - ran.end for ran in tasks)
    longest_round = max((ran.end - ran.start for ran in tasks if ran.is_round), default=0.0)
    return lateness + (
        bound if longest_round < _COMFORTABLE_ROUND * bound else 1.75 * max(bound, longest_round)
    )


def _tasks_around(history: Sequence[Ran], start: float, end: float) -> Sequence[Ran]:
    first = bisect_left(history, start, key=lambda ran: ran.answered_at)
    return history[first : bisect_left(history, end, key=lambda ran: ran.start)]
