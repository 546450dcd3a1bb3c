"""The requests that wait for a slot: by priority, then in turns among callers, then as they came."""

from bisect import bisect_left, insort
from typing import get_args

from tf_actor.actors.scheduler.request import Caller, Request, Size

_LOOKAHEAD = 8


def _order(request: Request) -> tuple[int, int, int]:
    priority, arrival = request.seniority
    return priority, request.place.turn, arrival


class WaitingLine:
    """Each size of prompt has a lane, so that those which must wait do not hide smaller ones."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lanes: dict[Size, list[Request]] = {size: [] for size in get_args(Size)}
        self._turn = 0

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def has_room_for(self, caller: Caller) -> bool:
        """The last eighth of the line is kept for callers who have little in it."""
        kept = self._limit // 8
        return len(self) < self._limit - (kept if caller.queued > kept // 8 else 0)

    def join(self, request: Request, size: Size) -> None:
        """An evicted request keeps the turn it had, and so goes near the front."""
        if request.run == 0:
            request.place.turn = request.caller.last_turn = max(self._turn, request.caller.last_turn) + 1
        request.place.size = size
        request.caller.queued += 1
        insort(self._lanes[request.place.size], request, key=_order)

    def leave(self, request: Request, *, admitted: bool) -> None:
        lane = self._lanes[request.place.size]
        del lane[bisect_left(lane, _order(request), key=_order)]
        request.caller.queued -= 1
        if admitted:
            self._turn = max(self._turn, request.place.turn)

    def change_lane(self, request: Request, size: Size) -> None:
        if size != request.place.size:
            self._lanes[request.place.size].remove(request)
            request.place.size = size
            insort(self._lanes[size], request, key=_order)

    def front(self, *, with_long: bool) -> list[Request]:
        lanes = (lane for size, lane in self._lanes.items() if with_long or size != "long")
        return sorted((request for lane in lanes for request in lane[:_LOOKAHEAD]), key=_order)
