"""Who holds a slot and pages, and who must give them up.

The pages that admitted prompts have yet to take are reserved, so a prefill never runs out by itself.
Only a growing stream can find the pool empty.
"""

from collections.abc import Iterator

from tf_actor.actors.scheduler.blame import may_run_beside
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.request import Request, Size
from tf_actor.actors.scheduler.waiting import WaitingLine
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import SchedulerSettings

_SHORT_PROMPT_TOKENS, _LONG_PROMPT_TOKENS = 128, 1024
_GROWTH_PAGES = 4  # Admitting a prompt leaves this many free for each live stream.
_PATIENCE_SECONDS = 5.0


class Admission:
    def __init__(self, settings: SchedulerSettings, memory: Memory) -> None:
        self._memory = memory
        self._long_tokens = settings.long_prefill_token_threshold or _LONG_PROMPT_TOKENS
        self._max_prefills = settings.max_num_partial_prefills or settings.parallel
        self._max_long, self._parallel = settings.max_long_partial_prefills, settings.parallel
        self._free_slots = list(reversed(range(settings.parallel)))
        self.waiting = WaitingLine(settings.max_queue)
        self.running: list[Request] = []
        self._starving: Request | None = None
        """This request was evicted or has long waited for pages. Later ones must leave it room."""

    def prefilling(self) -> list[Request]:
        return [request for request in self.running if request.state == "prefill"]

    def enqueue(self, request: Request) -> None:
        self.waiting.join(request, self._size_of(request))

    def _size_of(self, request: Request) -> Size:
        uncached = request.length - self._memory.cached_pages(request) * PAGE_TOKENS
        if uncached > self._long_tokens:
            return "long"
        return "short" if uncached <= _SHORT_PROMPT_TOKENS else "medium"

    def admit(self, now: float) -> Iterator[Request]:
        """Give slots to the waiting requests that fit."""
        while self._free_slots and self.waiting and (request := self._next_that_fits(now)):
            self.waiting.leave(request, admitted=True)
            request.start(self._free_slots.pop())
            self._memory.open(request)
            request.forget_lost_hits()
            if request is self._starving and request.run == 1:
                self._starving = None  # Its pages are reserved now.
            self.running.append(request)
            yield request

    def _next_that_fits(self, now: float) -> Request | None:
        if self._starving and self._starving.state in ("decode", "ended"):
            self._starving = None
        prefilling = self.prefilling()
        if len(prefilling) >= self._max_prefills:
            return None
        with_long = self._has_room_for_long(prefilling)
        candidates = self.waiting.front(with_long=with_long)
        if self._starving and self._starving.state == "queued":
            candidates.insert(0, self._starving)
        room = self.spare_pages() - sum(map(self._growth, self.running))
        for request in candidates:
            if self._memory.pages_to_admit(request) > room:
                if request.run > 0 or now - request.arrived_at > _PATIENCE_SECONDS:
                    self._protect(request)
            elif self._leaves_room(request) and may_run_beside(request, self.running):
                self.waiting.change_lane(request, self._size_of(request))  # The cache may have changed.
                if with_long or request.place.size != "long":
                    return request
        return None

    def _growth(self, request: Request) -> int:
        if request.state != "decode":
            return 0
        return min(_GROWTH_PAGES, pages_for(request.final_length - 1) - self._memory.held_pages(request))

    def _has_room_for_long(self, prefilling: list[Request]) -> bool:
        """By default, a further long prompt leaves the last slot to short ones: it would only wait there."""
        long = sum(request.place.size == "long" for request in prefilling)
        if self._max_long:
            return long < self._max_long
        return long == 0 or (long < self._parallel // 2 and len(self._free_slots) > 1)

    def _protect(self, request: Request) -> None:
        if self._starving is None or request.seniority < self._starving.seniority:
            self._starving = request

    def _leaves_room(self, request: Request) -> bool:
        """Whether the starving request will fit once its seniors end, however far its juniors grow."""
        starving = self._starving
        if starving is None or request.seniority <= starving.seniority:
            return True
        juniors = [other for other in (*self.running, request) if other.seniority > starving.seniority]
        claimed = sum(pages_for(other.final_length) for other in juniors)
        return claimed + starving.starting_pages <= self._memory.capacity

    def spare_pages(self) -> int:
        reserved = sum(
            pages_for(request.prefill_end) - self._memory.held_pages(request) for request in self.prefilling()
        )
        return self._memory.available - reserved

    def next_victim(self) -> Request:
        """Prompts that have yet to stream go first, then replays, then live streams; juniors before seniors."""

        def expendability(request: Request) -> tuple[bool, bool, tuple[int, int]]:
            prefilling = request.state == "prefill"
            return prefilling, prefilling and request.generated == 0, request.seniority

        return max(self.running, key=expendability)

    def evict(self, request: Request) -> None:
        self.remove(request)
        request.move_to("queued")
        self.enqueue(request)
        self._protect(request)

    def remove(self, request: Request) -> None:
        if request.state == "queued":
            self.waiting.leave(request, admitted=False)
            return
        self.running.remove(request)
        self._free_slots.append(request.slot)
        self._memory.release(request)
