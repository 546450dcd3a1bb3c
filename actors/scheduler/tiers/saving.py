"""Which pages are copied to a tier.

The disk gets each page as soon as it is finished, so that a crash loses little. Host memory is too small to
repeat what the device has, so it gets a page shortly before the device would reuse it. Snapshots are the exception.

Saving holds no page. If the device needs one before it has been copied, that page is not saved.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.memory.snapshots import SnapshotPool
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.tiers.tier import Tier
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_worker import Abandon, Save
from tf_actor.protocol.pages import KEY_BYTES, PAGE_TOKENS
from tf_actor.protocol.tiers import group_in, key_in, owner_in

_MOST_NAMES = 1024  # One `Save` looks at so many entries, and drops so many, which keeps a decision short.
_MOST_WRITES = 256
_MOST_SWEEPS, _MOST_SWEPT_PAGES = 4096, 1 << 20  # A disk that is further behind loses the oldest.
STUCK_SAVE_SECONDS = 60
# Host memory is offered pages until this share of a pool is free or saved. The tasks that are sent while one `Save`
# waits its turn and runs may take several chunks' worth.
_SAVED_AHEAD, _CHUNKS_AHEAD = 1 / 8, 4


class _Offer(NamedTuple):
    name: bytes
    is_wanted: bool = True
    """Whether to write it if the tier lacks it. If the tier has it, it counts as used either way."""
    caller: str = ""


class Saving(ABC):
    """It has one `Save` in flight at a time."""

    def __init__(self, tier: Tier, memory: Memory, tickets: Iterator[int]) -> None:
        self.tier, self._memory, self._tickets = tier, memory, tickets
        self.sent: Save | None = None
        self._watched: dict[bytes, int] = {}
        """These are the entries that it writes, with their pages."""
        self._put_back: deque[_Offer] = deque()
        """These offers were taken, and are still to be dealt with."""
        self.is_stuck_after = math.inf
        """The `Save` in flight should have been answered by this time."""

    @abstractmethod
    def _offers(self) -> Iterator[_Offer]:
        """Yield the next ones. None is lost if the caller stops asking."""

    def _page_of(self, name: bytes) -> int | None:
        return self._memory.groups[group_in(name)].pool.page_of(key_in(name))

    def abandon_reused(self) -> list[Abandon]:
        reused = [name for name, page in self._watched.items() if self._page_of(name) != page]
        for name in reused:
            del self._watched[name]
        return [Abandon(self.sent.ticket, reused)] if self.sent and reused else []

    def next_save(self, now: float) -> list[Save]:
        if self.sent:
            return []
        tier = self.tier
        # Writes wait for a backlog of drops, or the tier would pass its limit.
        chosen, callers = self._choose() if len(tier.dropped) <= _MOST_NAMES else ([], {})
        count = len(tier.dropped) if chosen else min(len(tier.dropped), _MOST_NAMES)
        if not (count or chosen or self._has_more()):
            return []
        dropped = [tier.dropped.popleft() for _ in range(count)]
        names, pages = [name for name, _ in chosen], [page for _, page in chosen]
        self.sent = Save(next(self._tickets), tier.name, dropped, names, pages, callers)
        self._watched = {name: page for name, page in chosen if page is not None}
        self.is_stuck_after = now + STUCK_SAVE_SECONDS
        return [self.sent]

    def _has_more(self) -> bool:
        """A `Save` may be empty, so that its answer prompts the next."""
        if not self._put_back:
            self._put_back.extend(itertools.islice(self._offers(), 1))
        return bool(self._put_back)

    def _choose(self) -> tuple[list[tuple[bytes, int | None]], dict[bytes, str]]:
        tier, chosen, callers = self.tier, list[tuple[bytes, int | None]](), dict[bytes, str]()
        put_back = (self._put_back.popleft() for _ in range(len(self._put_back)))
        for offer in itertools.islice(itertools.chain(put_back, self._offers()), _MOST_NAMES):
            name, size = offer.name, tier.entry_bytes[group_in(offer.name)]
            if tier.touch(name):
                chosen.append((name, None))
                callers[owner_in(name)] = offer.caller
            elif offer.is_wanted and size <= tier.limit and (page := self._page_of(name)) is not None:
                if len(tier.writing) == _MOST_WRITES or not tier.make_room(size):
                    self._put_back.appendleft(offer)
                    break
                tier.add(name)
                chosen.append((name, page))
                callers[owner_in(name)] = offer.caller
        return chosen, callers

    def note_answer(self, moved: Moved) -> None:
        assert self.sent
        tier = self.tier
        for index, (name, page) in enumerate(zip(self.sent.entries, self.sent.pages, strict=True)):
            if page is not None and (index >= moved.entries or name in moved.skipped):
                tier.drop(name)
            elif name in moved.skipped and tier.has(name):  # Somebody has deleted it.
                tier.drop(name)
                self._put_back.append(_Offer(name, caller=self.sent.callers[owner_in(name)]))
        tier.writing.clear()
        if moved.trouble == "full":
            tier.shed()
        self.sent, self._watched, self.is_stuck_after = None, {}, math.inf


class HostSaving(Saving):
    def __init__(self, tier: Tier, memory: Memory, tickets: Iterator[int], chunk_pages: int) -> None:
        super().__init__(tier, memory, tickets)
        self._chunk_pages, self._snapshot_groups = chunk_pages, []
        for index, group in enumerate(memory.groups):
            if isinstance(group.pool, SnapshotPool):
                self._snapshot_groups.append(index)
                group.pool.on_retired = partial(self._drop_snapshot, index)

    def _drop_snapshot(self, group: int, key: bytes) -> None:
        if self.tier.has(name := self.tier.name_of(group, key, b"")):
            self.tier.drop(name)

    def keep(self, group: int, keys: Iterable[bytes]) -> None:
        """Those that the tier has count as used, in this order."""
        for key in keys:
            self.tier.touch(self.tier.name_of(group, key, b""))

    def _pages_a_chunk(self, group: int) -> int:
        return 1 if self._memory.groups[group].is_sparse else self._chunk_pages

    def _offers(self) -> Iterator[_Offer]:
        for index, group in enumerate(self._memory.groups):
            pool = group.pool
            ahead = max(
                math.ceil(_SAVED_AHEAD * len(pool.holders)), _CHUNKS_AHEAD * self._pages_a_chunk(index)
            )
            while (page := pool.next_to_save(ahead)) is not None:
                key = pool.key_of(page)
                # A snapshot was saved long before the page that it follows, and should last as long.
                for other in () if index else self._snapshot_groups:
                    self.keep(other, [key])
                yield _Offer(self.tier.name_of(index, key, b""))

    def room_for(self, group: int, pages: int) -> int:
        """Return how many of them a restore may take now.

        It is quick enough to overtake the saving, and must leave saved pages for the tasks, which never wait.
        """
        pool, kept = self._memory.groups[group].pool, (_CHUNKS_AHEAD - 1) * self._pages_a_chunk(group)
        pending = {*self._watched, *(offer.name for offer in self._put_back)}
        looked_at = itertools.islice(pool.giving_way(), max(0, pages + kept - len(pool.free)))
        for safe, page in enumerate(looked_at, len(pool.free)):
            if page in pool.unsaved or self.tier.name_of(group, pool.key_of(page), b"") in pending:
                return max(0, safe - kept)
        return pages


class DiskSaving(Saving):
    def __init__(self, tier: Tier, memory: Memory, tickets: Iterator[int]) -> None:
        super().__init__(tier, memory, tickets)
        self._sweeps: deque[tuple[int, Iterator[_Offer]]] = deque()
        """Each comes with its number of pages."""
        self._swept_pages = 0

    def note_cached(self, request: Request, pages: range) -> None:
        """Any of a reply's pages may be the last before a crash."""
        reply = range(max(pages.start, request.generation.prompt_length // PAGE_TOKENS), pages.stop)
        if request.generated and any(group.is_sparse for group in self._memory.groups):
            # A stream leaves a snapshot only in the round after the one that filled its page.
            pages = range(max(0, pages.start - 1), pages.stop)
        self._add_sweep(request, pages, [index * PAGE_TOKENS for index in reply], is_leaving=False)

    def note_release(self, request: Request) -> None:
        """Its first pages count as used last, since the others are of no use without them."""
        end = self._memory.groups[0].tables[request].published
        self._add_sweep(request, range(end), [end * PAGE_TOKENS], is_leaving=True)

    def _add_sweep(self, request: Request, pages: range, ends: list[int], *, is_leaving: bool) -> None:
        """The sweep holds only keys, so that a slow disk keeps no request's tokens and pixels in memory."""
        if not (pages := range(pages.start, min(pages.stop, self.tier.pages))):
            return
        ends = [self._memory.groups[0].tables[request].branch, request.generation.prompt_length, *ends]
        tests = [group.worth_saving(request, ends, is_leaving=is_leaving) for group in self._memory.groups]
        caller = request.generation.caller if request.generation.cache_scope else ""
        indexes = pages[::-1] if is_leaving else pages
        self._sweeps.append(
            (len(pages), self._sweep(request.page_keys(pages), indexes, tests, request.owner, caller))
        )
        self._swept_pages += len(pages)
        while len(self._sweeps) > _MOST_SWEEPS or self._swept_pages > _MOST_SWEPT_PAGES:
            self._swept_pages -= self._sweeps.popleft()[0]

    def _sweep(
        self, keys: bytes, indexes: range, tests: Sequence[Callable[[int], bool]], owner: bytes, caller: str
    ) -> Iterator[_Offer]:
        first = min(indexes[0], indexes[-1])
        for index in indexes:
            key = keys[(index - first) * KEY_BYTES : (index - first + 1) * KEY_BYTES]
            for number, group in enumerate(self._memory.groups):
                # A snapshot that is no longer wanted does not count as used, so that it ages and goes.
                if (is_wanted := tests[number](index)) or not group.is_sparse:
                    yield _Offer(self.tier.name_of(number, key, owner), is_wanted, caller)

    def _offers(self) -> Iterator[_Offer]:
        while self._sweeps:
            if (offer := next(self._sweeps[0][1], None)) is None:
                self._swept_pages -= self._sweeps.popleft()[0]
            else:
                yield offer
