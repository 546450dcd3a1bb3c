"""Keeping room for a request that was evicted or has long waited for pages, so that others do not starve it."""

from tf_actor.actors.scheduler.reclaiming import Holders
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.shares import level_between, slots_of, standing
from tf_actor.protocol.pages import pages_for

_LIKELY_REPLY_TOKENS = 512


class Starving:
    """It protects one evicted request and one that has never run, so that constant evictions starve no prompt."""

    def __init__(self) -> None:
        self._evicted, self._new = _Protection(), _Protection()

    def queued(self) -> list[Request]:
        protected = self._evicted.request, self._new.request
        return [request for request in protected if request and request.state == "queued"]

    def protect(self, request: Request) -> None:
        (self._evicted if request.run else self._new).offer(request)

    def note_admission(self, request: Request) -> None:
        self._evicted.note_admission(request)
        self._new.note_admission(request)

    def note_departure(self, request: Request) -> None:
        self._evicted.note_departure(request)
        self._new.note_departure(request)

    def may_be_passed_by(self, request: Request, holders: Holders, capacity: int) -> bool:
        """An evicted request waits for no new one, or each might wait for the other."""
        protections = [self._evicted] if request.run else [self._evicted, self._new]
        return all(each.may_be_passed_by(request, holders, capacity) for each in protections)


class _Protection:
    """It holds the request with the best claim among those offered."""

    def __init__(self) -> None:
        self._request: Request | None = None
        self._passers: set[Request] = set()
        """These have been admitted since, and are still running."""

    @property
    def request(self) -> Request | None:
        """An evicted stream stays protected until it streams again."""
        if self._request and (self._request.state in ("decode", "ended") or self._request.paused):
            self._request = None
        return self._request

    def offer(self, request: Request) -> None:
        if self.request is None or standing(request, slots_of) < standing(self.request, slots_of):
            self._request, self._passers = request, set()

    def note_admission(self, request: Request) -> None:
        if request is not self.request:
            self._passers.add(request)
        elif request.run == 1:
            self._request = None  # Its pages are reserved now.

    def note_departure(self, request: Request) -> None:
        self._passers.discard(request)

    def may_be_passed_by(self, request: Request, holders: Holders, capacity: int) -> bool:
        """Whether it is still likely to fit once those that ran before it have ended."""
        starving = self.request
        if starving is None or _goes_before(request, starving, holders):
            return True
        is_newcomer = not request.callers[level_between(request, starving)].slots.count
        is_blocked_anyway = holders.pages_without(self._passers) + starving.starting_pages > capacity
        if is_newcomer and request.callers != starving.callers and not starving.run and is_blocked_anyway:
            return True  # That delays it by one reply at most, since no more pass once those before it have ended.
        claimed = sum(
            pages_for(min(each.final_length, each.length + _LIKELY_REPLY_TOKENS))
            for each in (*self._passers, request)
        )
        return claimed + starving.starting_pages <= capacity


def _goes_before(request: Request, starving: Request, holders: Holders) -> bool:
    """A caller that holds more pages than another would cannot ask that one to wait."""
    level = level_between(request, starving)
    if request.priorities[level] != starving.priorities[level]:
        return request.priorities[level] < starving.priorities[level]
    if request.callers == starving.callers:
        return request.arrival <= starving.arrival
    wanted = holders.pages[request.callers[level]] + request.starting_pages
    return holders.pages_beside(starving, level) >= wanted
