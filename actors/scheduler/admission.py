"""Who holds a slot on the workers and pages, and who must give them up.

There are more slots than seats, so prompts are computed while every seat is taken. The pages that admitted
prompts have yet to take are reserved, so a prefill never runs out by itself. Only a growing stream can find
the pool empty.
"""

from collections.abc import Callable, Iterator

from tf_actor.actors.scheduler.blame import may_run_beside
from tf_actor.actors.scheduler.callers import KEY, RELAYED_KEY, USER
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.reclaiming import Holders
from tf_actor.actors.scheduler.request import Request, Size
from tf_actor.actors.scheduler.shares import note_change, slots_of, standing
from tf_actor.actors.scheduler.starving import Starving
from tf_actor.actors.scheduler.waiting import WaitingLine
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import SchedulerSettings

_SHORT_PROMPT_TOKENS, _LONG_PROMPT_TOKENS = 128, 1024
_GROWTH_PAGES = 4  # Admitting a prompt leaves this many free for each live stream.
_PATIENCE_SECONDS = 5.0
_RECHECK_SECONDS = 0.25
_KEPT_SLOTS = 4  # A caller with a backlog leaves these free, so that a newcomer seldom costs an eviction.
_ENOUGH_PROMPTS = 32  # So many fill any chunk, and more would only slow each decision.
_CLAIMS_TRIED = 4


class Admission:
    def __init__(self, settings: SchedulerSettings, memory: Memory, evict: Callable[[Request], None]) -> None:
        self._memory, self._evict = memory, evict
        self._long_tokens = settings.long_prefill_token_threshold or _LONG_PROMPT_TOKENS
        self._max_prefills = settings.max_num_partial_prefills
        self._max_long, self._long_for_a_key = settings.max_long_partial_prefills, settings.streams // 2
        self._free_slots = list(reversed(range(settings.slots)))
        self.waiting = WaitingLine(settings.max_queue)
        self.running: list[Request] = []
        self._starving = Starving()
        self._hopeless: tuple[int, ...] = ()
        """Nobody could be admitted in this situation."""

    def prefilling(self) -> list[Request]:
        return [request for request in self.running if request.state == "prefill"]

    def ready(self) -> list[Request]:
        return [request for request in self.running if request.awaits_first_seat]

    def enqueue(self, request: Request) -> None:
        self.waiting.join(request, self._size_of(request))
        self._hopeless = ()

    def note_pause(self, request: Request, paused: bool) -> None:
        if is_queued := request.state == "queued":
            self.waiting.leave(request)
        request.pause(paused)
        if is_queued:
            self.waiting.join(request, request.place.size)
        self._hopeless = ()

    def _size_of(self, request: Request) -> Size:
        uncached = request.length - self._memory.cached_pages(request) * PAGE_TOKENS
        if uncached > self._long_tokens:
            return "long"
        return "short" if uncached <= _SHORT_PROMPT_TOKENS else "medium"

    def admit(self, now: float) -> Iterator[Request]:
        """Give slots to the waiting requests that fit, or that are owed room."""
        while self.waiting and (situation := self._situation(now)) != self._hopeless:
            if (request := self._next_that_fits(now)) is None:
                self._hopeless = situation
                return
            self.waiting.leave(request, admitted=True)
            request.start(self._free_slots.pop())
            note_change(request, slots_of, +1)
            self._memory.open(request)
            request.forget_lost_hits()
            self._starving.note_admission(request)
            self.running.append(request)
            self._hopeless = ()
            yield request

    def _situation(self, now: float) -> tuple[int, ...]:
        """It covers what changes without a word to this class. The time stands for the cache's contents."""
        seated = sum(request.seat.is_held for request in self.running)
        return len(self.prefilling()), seated, self._memory.is_releasing, int(now / _RECHECK_SECONDS)

    def _next_that_fits(self, now: float) -> Request | None:
        """Make room for it too, if it is owed that."""
        idle = [request for request in self.running if not request.seat.is_held]
        if not self._may_admit_any(idle):
            return None
        long = [request for request in self.prefilling() if request.place.size == "long"]
        holders, room, claims = Holders(self.running, self._memory), self._room(), set[object]()
        for request in self._candidates(long):
            slots_short = self._slots_needed(request, long) - len(self._free_slots)
            pages_short = self._memory.pages_to_admit(request) - room
            if pages_short > 0 and (request.run > 0 or now - request.arrived_at > _PATIENCE_SECONDS):
                self._starving.protect(request)
            if not self._may_run(request, holders):
                continue
            is_held_back, claim = self._is_running_ahead(request, idle), (request.callers, request.place.size)
            if slots_short <= 0 and pages_short <= 0 and not is_held_back:
                return request
            if claim not in claims and len(claims) < _CLAIMS_TRIED:
                claims.add(claim)
                if self._make_room(request, holders, slots_short, pages_short, is_held_back):
                    return request
        return None

    def _may_admit_any(self, idle: list[Request]) -> bool:
        """A key's only request never loses its slot, unless its reader is behind."""
        if self._max_prefills and len(self.prefilling()) >= self._max_prefills:
            return False
        return bool(self._free_slots) or any(
            each.paused or each.callers[KEY].slots.count > 1 for each in idle
        )

    def _may_run(self, request: Request, holders: Holders) -> bool:
        leaves_room = self._starving.may_be_passed_by(request, holders, self._memory.capacity)
        return leaves_room and may_run_beside(request, self.running)

    def _candidates(self, long: list[Request]) -> Iterator[Request]:
        """Yield those that the limits on long prompts allow, the best claim first."""
        found = self.waiting.front(with_long=not self._max_long or len(long) < self._max_long)
        if (starving := self._starving.request) and starving.state == "queued" and starving not in found:
            found.append(starving)
        for request in sorted(found, key=lambda request: standing(request, slots_of)):
            self.waiting.change_lane(request, self._size_of(request))  # The cache may have changed.
            if request.place.size != "long" or self._has_room_for_long(request, long):
                yield request

    def _has_room_for_long(self, request: Request, long: list[Request]) -> bool:
        """By default, the limit is each key's own, and holds back no user's first."""
        if self._max_long:
            return len(long) < self._max_long
        of_key = [each for each in long if each.callers[RELAYED_KEY] is request.callers[RELAYED_KEY]]
        return len(of_key) < self._long_for_a_key or all(each.callers != request.callers for each in of_key)

    def _slots_needed(self, request: Request, long: list[Request]) -> int:
        """A further long prompt leaves the last slot to short ones."""
        return 2 if long and request.place.size == "long" else 1

    def _is_running_ahead(self, request: Request, idle: list[Request]) -> bool:
        """Whether slots are scarce, and its caller already has a request like it that is not streaming."""
        if len(self._free_slots) > _KEPT_SLOTS and len(idle) < _ENOUGH_PROMPTS:
            return False
        is_long = request.place.size == "long"
        level = RELAYED_KEY if is_long else USER
        return any(
            each.callers[level] is request.callers[level]
            and (each.place.size == "long") == is_long
            and each.priorities[USER] <= request.priorities[USER]
            and not each.paused
            for each in idle
        )

    def _make_room(
        self, request: Request, holders: Holders, slots_short: int, pages_short: int, is_held_back: bool
    ) -> bool:
        """One that could evict somebody for a slot may have the slots that are kept for newcomers."""
        if is_held_back and not holders.victims_for(request, slots_short=1, pages_short=0):
            return False
        if pages_short > 0 and self._memory.is_releasing:
            return False
        victims = holders.victims_for(request, slots_short, pages_short)
        for victim in victims:
            self._evict(victim)
            while pages_short > 0 and self._memory.is_releasing:
                self._memory.settle()
            slots_short -= 1
            if slots_short <= 0 and self._memory.pages_to_admit(request) <= self._room():
                break
        return bool(victims) or (slots_short <= 0 and pages_short <= 0)

    def _room(self) -> int:
        return self.spare_pages() - sum(map(self._growth, self.running))

    def _growth(self, request: Request) -> int:
        if request.state != "decode":
            return 0
        return min(_GROWTH_PAGES, pages_for(request.final_length - 1) - self._memory.held_pages(request))

    def spare_pages(self) -> int:
        reserved = sum(
            pages_for(request.prefill_end) - self._memory.held_pages(request) for request in self.prefilling()
        )
        return self._memory.available - reserved

    def next_victim(self) -> Request:
        """It is evicted for a stream that needs a page, and later arrivals will leave it room."""
        victim = Holders(self.running, self._memory).victim_of_growth()
        self._starving.protect(victim)
        return victim

    def requeue(self, request: Request) -> None:
        self.remove(request)
        request.move_to("queued")
        self.enqueue(request)

    def remove(self, request: Request) -> None:
        self._hopeless = ()
        if request.state == "queued":
            self.waiting.leave(request)
            return
        self.running.remove(request)
        self._starving.note_departure(request)
        self._free_slots.append(request.slot)
        note_change(request, slots_of, -1)
        self._memory.release(request)
