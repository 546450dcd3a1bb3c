"""Who is in the decode round. A seat is one of the `--parallel` places, which the manual calls a stream's slot.

A request holds one only while it can use it: not during its first prefill, and not while its reader is behind.
A stream that loses its seat keeps its pages and its state on the workers, so going on costs nothing.
"""

from collections.abc import Iterable

from tf_actor.actors.scheduler.callers import Caller
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.shares import (
    note_change,
    possible_claimants,
    seats_of,
    standing,
    victim_by_count,
)
from tf_actor.protocol.messages.to_admin import RequestState


def _seats_held(caller: Caller) -> float:
    return caller.seats.count


class Seats:
    def __init__(self, count: int) -> None:
        self.count, self.pauses = count, 0
        self._seated: list[Request] = []
        self._settled: list[tuple[Request, RequestState]] = []
        """The seats were last shared among these."""

    def __len__(self) -> int:
        return len(self._seated)

    def share(self, running: Iterable[Request]) -> list[Request]:
        """Return the requests that have just got a seat."""
        wanting = [(request, request.state) for request in running if request.wants_seat]
        if wanting == self._settled:
            return []
        for request in [request for request in self._seated if not request.wants_seat]:
            self.vacate(request)
        self._settled = wanting
        waiting, arrived = [request for request, _ in wanting if not request.seat.is_held], []
        while waiting and (claimant := self._next_to_sit(waiting)):
            waiting.remove(claimant)
            self._seat(claimant)
            arrived.append(claimant)
        for request in waiting:
            request.seat.is_lent |= request.seat.has_been_held
            request.seat.is_late |= request.state == "decode" and not request.seat.has_been_held
        return [request for request in arrived if request.seat.is_held]

    def _next_to_sit(self, waiting: list[Request]) -> Request | None:
        """If it is owed a seat and none is free, another stream is paused for it."""
        if len(self._seated) + len(waiting) > self.count:
            waiting.sort(key=lambda request: standing(request, seats_of))
        if len(self._seated) < self.count:
            return waiting[0]
        firsts: dict[object, Request] = {}
        for request in waiting:
            if request.state == "decode":  # A stream that is being recomputed could not use it yet.
                firsts.setdefault(request.callers, request)
        for request in possible_claimants(firsts.values(), self._seated, _seats_held):
            if victim := victim_by_count(request, self._seated, _seats_held):
                self._unseat(victim)
                self.pauses += 1
                waiting.append(victim)
                return request
        return None

    def vacate(self, request: Request) -> None:
        if request.seat.is_held:
            self._unseat(request)
            self._settled = []

    def _seat(self, request: Request) -> None:
        self._seated.append(request)
        request.seat.is_held = request.seat.has_been_held = True
        note_change(request, seats_of, +1)

    def _unseat(self, request: Request) -> None:
        self._seated.remove(request)
        request.seat.is_held = False
        note_change(request, seats_of, -1)
