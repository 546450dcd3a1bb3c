"""The rules on seats that every simulated run must keep. They read each generation's own fields, not the shares."""

from collections import Counter
from collections.abc import Callable, Sequence

from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.simulator.violations import require
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.messages.generation import AMONG_KEYS
from tf_actor.protocol.messages.to_worker import streams_in


def _key(request: Request) -> str:
    return request.generation.caller.partition("/")[0]


def _priority_among_keys(request: Request) -> int:
    generation = request.generation
    return generation.priority if generation.priority_level == AMONG_KEYS else 0


class SeatWatch:
    """Call it after every event. It also notes in each client when its stream was paused for another."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._seated: list[Request] = []
        self._lent: list[Request] = []
        self._tasks_seen = 0

    def __call__(self) -> None:
        world = self._world
        requests, parallel = world.scheduler.requests.values(), world.scheduler.settings.streams
        seated = [request for request in requests if request.seat.is_held]
        sent, self._tasks_seen = world.history[self._tasks_seen :], len(world.history)
        require(
            all(streams_in(ran.task) <= parallel for ran in sent), "a round has no more streams than seats"
        )
        require(
            not any(request.paused for request in seated), "a stream whose reader is behind holds no seat"
        )
        waiting = [
            each for each in requests if each.state == "decode" and each.wants_seat and each not in seated
        ]
        require(not waiting or len(seated) == parallel, "no seat is free while a stream waits")
        for request in waiting:
            _check_share(request, seated)
        lent = [request for request in requests if request.seat.is_lent]
        for request in (each for each in lent if each in self._seated):
            self._check_pause(request)
        for request in {*lent, *self._lent}:
            world.clients[request.generation.id].pauses.append(world.now)
        self._seated, self._lent = seated, lent

    def _check_pause(self, paused: Request) -> None:
        """The key's other stream may have ended, or been evicted, in the same event."""
        others = (
            *self._seated,
            *(each for each in self._world.scheduler.requests.values() if each.seat.has_been_held),
        )
        require(
            any(each is not paused and _key(each) == _key(paused) for each in others),
            "a key's only stream is never paused",
        )


def _check_share(waiting: Request, seated: Sequence[Request]) -> None:
    _check_level(waiting, seated, _key, _priority_among_keys, "keys share the seats")
    fellows = [each for each in seated if each.generation.caller == waiting.generation.caller]
    _check_level(
        waiting,
        fellows,
        lambda each: each.generation.user,
        lambda each: each.generation.priority,
        "a key's users share its seats",
    )


def _check_level(
    waiting: Request,
    seated: Sequence[Request],
    owner: Callable[[Request], str],
    priority: Callable[[Request], int],
    rule: str,
) -> None:
    held = Counter(map(owner, seated))
    rivals = (each for each in seated if priority(each) >= priority(waiting))
    require(all(held[owner(each)] < held[owner(waiting)] + 2 for each in rivals), rule)
