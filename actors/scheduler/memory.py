"""KV pages and the prefix cache.

Workers run tasks in the order sent. So a page may be shared once the task that writes its last layer has
been sent, and reused once the last task that reads it has been.

Whoever holds a cached page holds all the pages before it, and releases them last. The cached pages of any
sequence therefore form a prefix of it, and so do those in use, which lets bisection count them.

That is true of the first cache group, by which memory is counted. If the others have a window, a sequence
lets go of their pages as it moves on, and their pools are sized never to run out.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import PageRun
from tf_actor.protocol.pages import PAGE_TOKENS, first_page_seen, pages_for

_PAGES_PER_SETTLING = 512
GONE = -1
"""A table's entry for a page that the window has passed."""


class PagePool:
    """The pages of one cache group. Each is free, in use, or held only by the cache."""

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))
        self.holders = [0] * size
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Cached pages that nobody holds, least recently used first."""
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def has(self, key: bytes) -> bool:
        return key in self._pages

    def is_held(self, key: bytes) -> bool:
        return key in self._pages and self.holders[self._pages[key]] > 0

    def take(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, key: bytes) -> int:
        page = self._pages[key]
        self.idle.pop(page, None)
        self.holders[page] += 1
        return page

    def publish(self, key: bytes, page: int) -> int:
        """Cache a full page. If the cache has its twin, the holder gets that one in exchange."""
        if key in self._pages:
            self.release(page)
            return self.share(key)
        self._pages[key], self._keys[page] = page, key
        return page

    def release(self, page: int, *, is_cold: bool = False) -> None:
        """A cold page stays cached, but is the first to give way."""
        if page == GONE:
            return
        self.holders[page] -= 1
        if self.holders[page] > 0:
            return
        if page in self._keys:
            self.idle[page] = None
            self.idle.move_to_end(page, last=not is_cold)
        else:
            self.free.append(page)


class Memory:
    def __init__(
        self, pages: int, groups: int, caching: bool, window: int = 0, sizes: Sequence[int] = ()
    ) -> None:
        self.capacity, self.caching, self._window = pages, caching, window
        self.pools = [PagePool(size) for size in sizes or [pages] * groups]
        self.releasing: list[list[list[int]]] = []
        """The tables of requests that have gone, still holding the pages that `settle` has not reached."""

    def clear(self) -> None:
        """Forget everything, as the workers have. No request may hold pages."""
        self.pools = [PagePool(len(pool.holders)) for pool in self.pools]
        self.releasing = []

    def resize(self, pages: int, sizes: Sequence[int]) -> None:
        """Only after `clear`."""
        assert self.available == self.capacity
        self.capacity, self.pools = pages, [PagePool(size) for size in sizes]

    @property
    def available(self) -> int:
        return min(len(pool.free) + len(pool.idle) for pool in self._whole_pools)

    @property
    def _whole_pools(self) -> list[PagePool]:
        return self.pools[:1] if self._window else self.pools

    def cached_pages(self, request: Request) -> int:
        """The longest prefix from which it can go on: the windowed groups must hold the end of it."""
        end = self._leading_pages(request, PagePool.has)
        index = end - 1
        while self._window and index >= first_page_seen(end * PAGE_TOKENS, self._window):
            if not all(pool.has(request.page_key(index)) for pool in self.pools[1:]):
                end = index
            index -= 1
        return end

    def pages_to_admit(self, request: Request) -> int:
        """How far `available` must fall to hold the request."""
        held = self._leading_pages(request, PagePool.is_held)
        return request.starting_pages - (min(held, self.cached_pages(request)) if self._window else held)

    def _leading_pages(self, request: Request, test: Callable[[PagePool, bytes], bool]) -> int:
        def fails(index: int) -> bool:
            key = request.page_key(index)
            return not all(test(pool, key) for pool in self._whole_pools)

        pages = range(request.reusable_pages)
        return 0 if not pages or fails(0) else bisect_left(pages, True, key=fails)

    def open(self, request: Request) -> None:
        request.tables = [[] for _ in self.pools]
        request.planned = request.drafted = request.mapped = request.published = request.passed = 0
        request.encoded = 0
        request.branch = self._leading_pages(request, PagePool.has) * PAGE_TOKENS if self._window else 0

    def adopt(self, request: Request) -> None:
        """Move a prompt with no chunk under way past whatever the cache holds of it."""
        first = request.planned // PAGE_TOKENS
        if first >= request.reusable_pages or not self.pools[0].has(request.page_key(first)):
            return
        end = self.cached_pages(request)
        if end <= first:
            return
        keys = [request.page_key(index) for index in range(first, end)]
        for group, (pool, table) in enumerate(zip(self.pools, request.tables, strict=True)):
            while len(table) > first:
                pool.release(table.pop())  # partly written
            gone = max(0, first_page_seen(end * PAGE_TOKENS, self._window) - first) if group else 0
            table += [*[GONE] * gone, *map(pool.share, keys[gone:])]
        self._slide(request, end * PAGE_TOKENS)
        if request.run == 1:  # later, it finds pages that it computed itself
            request.cached += end * PAGE_TOKENS - request.planned
        request.planned = request.prefilled = end * PAGE_TOKENS
        request.mapped, request.published = min(request.mapped, first), end

    def grow(self, request: Request, tokens: int) -> None:
        for pool, table in zip(self.pools, request.tables, strict=True):
            table += (pool.take() for _ in range(pages_for(tokens) - len(table)))

    def rewind(self, request: Request) -> None:
        """Give back the pages of a chunk that was discarded."""
        kept = pages_for(request.planned)
        for pool, table in zip(self.pools, request.tables, strict=True):
            while len(table) > kept:
                pool.release(table.pop())
        request.mapped = min(request.mapped, kept)

    def publish(self, request: Request) -> None:
        """Cache the pages that are planned in full and whose tokens are known, and move the window on."""
        while self.caching and request.published < min(request.planned, request.length) // PAGE_TOKENS:
            index = request.published
            for pool, table in zip(self.pools, request.tables, strict=True):
                page = pool.publish(request.page_key(index), table[index])
                if page != table[index]:
                    table[index], request.mapped = page, min(request.mapped, index)
            request.published += 1
        self._slide(request, min(request.planned - request.drafted, request.length))

    def _slide(self, request: Request, position: int) -> None:
        """Let go of the pages that no row from `position` on can see."""
        passed = first_page_seen(position, self._window)
        for index in range(request.passed, passed):
            is_cold = not self._may_end_a_hit(request, index)
            for pool, table in zip(self.pools[1:], request.tables[1:], strict=True):
                pool.release(table[index], is_cold=is_cold)
                table[index] = GONE
        request.passed = max(request.passed, passed)

    def _may_end_a_hit(self, request: Request, index: int) -> bool:
        """Later prompts mostly branch off where this one did, or near its end. The rest would only push those out."""
        ends = request.branch, request.generation.prompt_length
        return any(
            first_page_seen(end - PAGE_TOKENS, self._window) <= index <= end // PAGE_TOKENS for end in ends
        )

    def unmapped(self, request: Request) -> list[PageRun]:
        """The table entries that the workers have yet to learn."""
        first, request.mapped = request.mapped, len(request.tables[0])
        if first == request.mapped:
            return []
        return [
            PageRun(request.slot, group, first, table[first:]) for group, table in enumerate(request.tables)
        ]

    def release(self, request: Request) -> None:
        for pool, table in zip(self.pools[1:], request.tables[1:], strict=True) if self._window else ():
            for index in reversed(range(request.passed, len(table))):  # at once: the pool has none to spare
                pool.release(table[index])
                table[index] = GONE
        self.releasing.append(request.tables)
        request.tables = []
        self.settle()

    def settle(self) -> None:
        """Return some of the released pages, newest first, so that a huge request's end stalls nobody."""
        for _ in range(_PAGES_PER_SETTLING):
            while self.releasing and not self.releasing[-1][0]:
                self.releasing.pop()
            if not self.releasing:
                return
            for pool, table in zip(self.pools, self.releasing[-1], strict=True):
                pool.release(table.pop())
