"""Whom to evict, when a newcomer lacks a slot on the workers or pages, or a stream lacks a page."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from tf_actor.actors.scheduler.callers import KEY, USER, Caller
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.shares import Held, most_expendable, richest_rivals, victim_by_count

Tally = defaultdict[Caller, float]


class Holders:
    """The running requests at one moment, and what each caller holds through them."""

    def __init__(self, running: Sequence[Request], memory: Memory) -> None:
        self._running, self._memory = running, memory

    @cached_property
    def _charges(self) -> dict[Request, float]:
        return {request: self._memory.charge(request) for request in self._running}

    @cached_property
    def pages(self) -> Tally:
        tally: Tally = defaultdict(float)
        for request, pages in self._charges.items():
            for caller in request.callers:
                tally[caller] += pages
        return tally

    def pages_without(self, requests: Collection[Request]) -> float:
        """Return what all the others hold."""
        return sum(pages for request, pages in self._charges.items() if request not in requests)

    def pages_beside(self, request: Request, level: int) -> float:
        """Return what its caller at this level holds through other requests."""
        return self.pages[request.callers[level]] - self._charges.get(request, 0.0)

    def victim_of_growth(self) -> Request:
        """A stream whose reader is behind goes first. Then the key that holds most loses one, if it has several."""

        def expendability(request: Request) -> tuple[float, ...]:
            key = request.callers[KEY]
            return request.paused, request.priorities[KEY], key.slots.count > 1, self.pages[key]

        last = max(self._running, key=expendability)
        requests = [each for each in self._running if each.callers[KEY] is last.callers[KEY]]
        return most_expendable(requests, self.pages.__getitem__)

    def victims_for(self, claimant: Request, slots_short: int, pages_short: int) -> list[Request]:
        """Return the requests that must make room for it, or none if all that it may evict would not do."""
        victims: list[Request] = []
        left, lost = list(self._running), defaultdict[Caller, int](int)
        pages = self.pages.copy() if pages_short > 0 else defaultdict(float)
        while len(victims) < slots_short or pages_short > 0:
            victim = next((each for each in reversed(left) if each.paused), None)
            if victim is None and pages_short > 0:
                victim = self._victim_for_pages(claimant, left, pages)
            elif victim is None:
                victim = _victim_for_slot(claimant, left, lambda caller: caller.slots.count - lost[caller])
            if victim is None:
                return []
            victims.append(victim)
            left.remove(victim)
            for caller in victim.callers:
                lost[caller] += 1
                pages[caller] -= self._charges[victim] if pages_short > 0 else 0
            pages_short -= self._memory.pages_freed(victim, claimant)
        return victims

    def _victim_for_pages(self, claimant: Request, left: list[Request], pages: Tally) -> Request | None:
        """The loser keeps a request. It also keeps as much as the claimant's caller, unless that has nothing."""
        for level, rivals in richest_rivals(claimant, left, pages.__getitem__):
            victim = most_expendable(rivals, pages.__getitem__)
            own, theirs = pages[claimant.callers[level]], pages[victim.callers[level]]
            kept = theirs - self._charges[victim] if claimant.callers[level].slots.count else theirs - 1
            if len(rivals) > 1 and kept >= own + claimant.starting_pages:
                return victim
        return None


def _victim_for_slot(claimant: Request, left: list[Request], held: Held) -> Request | None:
    """A stream is evicted only as a last resort, and for a prompt that can soon use its seat."""
    if victim := victim_by_count(claimant, [each for each in left if not each.seat.is_held], held):
        return victim
    is_newcomer = claimant.place.size != "long" and not claimant.callers[USER].slots.count
    return victim_by_count(claimant, left, held) if is_newcomer else None
