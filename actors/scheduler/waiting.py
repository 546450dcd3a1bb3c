"""The requests that wait to be admitted. `shares.standing` orders them, and this finds the few worth comparing."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from heapq import nsmallest
from typing import get_args

from tf_actor.actors.scheduler.callers import RELAYED_KEY, USER, Caller, Chain
from tf_actor.actors.scheduler.request import Request, Size

_LOOKAHEAD = 4
_QUEUED_FOR_EACH_FREE_PLACE = 31, 15, 7
"""At each level, a caller may have so many. One user can fill seven eighths, and floods tend to equal parts."""


def _order(request: Request) -> tuple[int, int, int]:
    return request.priorities[USER], request.place.turn, request.arrival


def _need(line: list[Request]) -> tuple[int, ...]:
    """This is the part of a standing that all of the line has in common."""
    (key, relayed, _), (among_keys, among_relayed, _) = line[0].callers, line[0].priorities
    return among_keys, key.slots.count, key.slots.turn, among_relayed, relayed.slots.count, relayed.slots.turn


class WaitingLine:
    """Each size of prompt has a lane, so that those which must wait do not hide smaller ones.

    In a lane each key has its own line: by priority, then in turns among its users, then as they came.
    A request whose reader is behind is counted, but stands in no line.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._count = limit, 0
        # A key must not fill a short queue, unless it is so short that one user may.
        most = max(limit - 1, _QUEUED_FOR_EACH_FREE_PLACE[USER])
        self._for_each_free_place = [min(count, most) for count in _QUEUED_FOR_EACH_FREE_PLACE]
        self._lanes: dict[Size, dict[Caller, list[Request]]] = {size: {} for size in get_args(Size)}

    def __len__(self) -> int:
        return self._count

    def has_room_for(self, callers: Chain, ready: Sequence[Request]) -> bool:
        """`ready` are the prompts that wait for a seat, which count as queued too."""
        free = self._limit - self._count - len(ready)
        return all(
            caller.queued + sum(caller in request.callers for request in ready) < most * free
            for caller, most in zip(callers, self._for_each_free_place, strict=True)
        )

    def join(self, request: Request, size: Size) -> None:
        """One that has waited before keeps the turn it had, and so goes near the front."""
        _, key, user = request.callers
        if not request.place.turn:
            request.place.turn = user.last_in_line = max(key.turn_in_line, user.last_in_line) + 1
        request.place.size = size
        self._count_in(request, +1)
        if not request.paused:
            insort(self._lanes[size].setdefault(key, []), request, key=_order)

    def leave(self, request: Request, *, admitted: bool = False) -> None:
        key, lane = request.callers[RELAYED_KEY], self._lanes[request.place.size]
        self._count_in(request, -1)
        if admitted:
            key.turn_in_line = max(key.turn_in_line, request.place.turn)
        if not request.paused:
            del lane[key][bisect_left(lane[key], _order(request), key=_order)]
            if not lane[key]:
                del lane[key]

    def _count_in(self, request: Request, change: int) -> None:
        self._count += change
        for caller in request.callers:
            caller.queued += change

    def change_lane(self, request: Request, size: Size) -> None:
        if size != request.place.size:
            self.leave(request)
            self.join(request, size)

    def front(self, *, with_long: bool) -> list[Request]:
        lanes = (lane for size, lane in self._lanes.items() if with_long or size != "long")
        lines = (line for lane in lanes for line in nsmallest(_LOOKAHEAD, lane.values(), key=_need))
        return [request for line in lines for request in _front_of(line)]


def _front_of(line: list[Request]) -> Iterator[Request]:
    """Yield its first few, and then the first of some other users, whom one user's backlog must not hide."""
    yield from line[:_LOOKAHEAD]
    seen, newcomers = {request.callers[USER] for request in line[:_LOOKAHEAD]}, 0
    if sum(user.queued for user in seen) == line[0].callers[RELAYED_KEY].queued:
        return
    for request in line:
        if (user := request.callers[USER]) not in seen:
            yield request
            seen.add(user)
            newcomers += not user.slots.count
            if newcomers == _LOOKAHEAD:
                return
