"""The rules on time that the deadline policy must keep, less the exceptions that it states.

The margin follows the overruns that have been seen, so it cannot cover them all. A gap may pass the bound only by
what its tasks overran, and tasks may not overrun by much.
"""

import itertools
from bisect import bisect_left
from collections.abc import Collection, Sequence

from tf_actor.actors.simulator.violations import require
from tf_actor.actors.simulator.world import Client, Ran, World
from tf_actor.protocol.messages.to_worker import Round

_COMFORTABLE_ROUND = 0.5
"""Once a round takes this share of the bound, a prompt's shortest step may not fit beside it."""
_LARGEST_MISS = 0.25
_WIDEST_AUTO = 1.0


def check_timing(world: World, paused: Collection[str]) -> None:
    policy, missed = world.scheduler.policy, 0
    # Of two answers that come at once, the first ends the gap.
    bounds = {(ran.answered_at, name): ran.bound for ran in reversed(world.history) for name in ran.names}
    widest = _WIDEST_AUTO if policy.max_gap_ms == "auto" else policy.reaction
    require(all(bound <= widest for bound in bounds.values()), "the bound widens no further than it may")
    for name, client in world.clients.items():
        if name in paused:
            continue
        for earlier, later in itertools.pairwise(client.arrivals):
            if later - earlier > (
                bound := bounds.get((later, name)) or _bound_when_drawn(world, name, later)
            ):
                missed += 1
                excused = _was_set_aside(client, earlier, later)
                require(excused or later - earlier <= _allowed(world, bound, earlier, later), "the gap holds")
        if (lingered := client.worked_until - client.ended_at) > policy.reaction:
            allowed = _allowed(world, policy.reaction, client.ended_at, client.worked_until)
            require(lingered <= allowed, "a cancel is prompt")
    require(paused or sum(world.scheduler.stats().missed_gaps.values()) == missed, "missed gaps are counted")


def _bound_when_drawn(world: World, name: str, released_at: float) -> float:
    """The token waited for a seat."""
    return next(
        ran.bound for ran in reversed(world.history) if name in ran.names and ran.answered_at < released_at
    )


def _was_set_aside(client: Client, earlier: float, later: float) -> bool:
    return any(earlier <= time <= later for time in (*client.admissions[1:], *client.pauses))


def _allowed(world: World, bound: float, start: float, end: float) -> float:
    """Return the bound, stretched by late replies, by overruns, and by rounds that are themselves too long."""
    tasks = _tasks_around(world.history, start, end)
    lateness = sum(ran.answered_at - ran.end for ran in tasks)
    overrun = sum(max(0.0, ran.end - ran.start - ran.task.expected_seconds) for ran in tasks)
    longest_round = max((ran.end - ran.start for ran in tasks if isinstance(ran.task, Round)), default=0.0)
    if longest_round >= _COMFORTABLE_ROUND * bound:
        return lateness + 1.75 * max(bound, longest_round)
    return lateness + bound + min(overrun, _LARGEST_MISS * bound)


def _tasks_around(history: Sequence[Ran], start: float, end: float) -> Sequence[Ran]:
    first = bisect_left(history, start, key=lambda ran: ran.answered_at)
    return history[first : bisect_left(history, end, key=lambda ran: ran.start)]
