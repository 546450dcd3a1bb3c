"""State that keeps every page of a sequence.

Whoever holds a cached page holds all the pages before it, and releases them last. The cached pages of any
sequence therefore form a prefix of it, and so do those in use, which lets bisection count them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tf_actor.actors.scheduler.memory.pool import GONE, PagePool
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for

_PAGES_PER_SETTLING = 512


@dataclass
class Table:
    branch: int
    """At this position the sequence leaves those that were cached when it was admitted."""
    pages: list[int] = field(default_factory=list)
    mapped: int = 0
    """The workers know so many leading entries."""
    published: int = 0
    """So many leading entries are in the prefix cache."""
    passed: int = 0
    """So many leading entries have been let go."""

    def cut(self, length: int, pool: PagePool) -> None:
        while len(self.pages) > length:
            pool.release(self.pages.pop())
        self.mapped = min(self.mapped, length)


def leading_pages(request: Request, most: int, test: Callable[[bytes], bool]) -> int:
    if not most or not test(request.page_key(0)):
        return 0
    return bisect_left(range(most), True, key=lambda index: not test(request.page_key(index)))


class PagedGroup:
    is_bounded = False
    """Whether its pool allows each request only so many pages, and not as many as the first group's."""
    is_sparse = False
    """Whether few of a sequence's entries are ever cached, and a chunk takes about one page."""

    def __init__(self, size: int) -> None:
        self.pool = PagePool(size)
        self.tables: dict[Request, Table] = {}
        self.releasing: list[list[int]] = []
        """Requests that have gone leave their pages here, until `settle` reaches them."""

    def open(self, request: Request, branch: int) -> None:
        self.tables[request] = Table(branch)

    def hit_end(self, request: Request, most: int, has: Callable[[bytes], bool]) -> int:
        """Return the most pages, up to `most`, after which a cache hit may end."""
        return leading_pages(request, most, has)

    def worth_saving(
        self, request: Request, ends: Iterable[int], *, is_leaving: bool
    ) -> Callable[[int], bool]:
        """Return a test of whether a later hit is likely to need a page, if one may end near these positions.

        The test outlives the request, so it must not hold it.
        """
        return lambda index: True

    def first_needed(self, position: int) -> int:
        """Return the first page that the rows from this position on read."""
        return 0

    def expect_hit(self, request: Request, end: int) -> None:
        """A restore has begun, after which the request will adopt the pages up to here."""

    def adopt(self, request: Request, first: int, end: int) -> None:
        """Take those of these pages that are still needed from the cache, in place of any that is partly written."""
        table, needed = self.tables[request], max(first, self.first_needed(end * PAGE_TOKENS))
        table.cut(first, self.pool)
        table.pages += [GONE] * (needed - first)
        table.pages += (self.pool.share(request.page_key(index)) for index in range(needed, end))
        table.published = end
        self.pass_to(request, end * PAGE_TOKENS)

    def has_room_for(self, prompts: Iterable[Request]) -> bool:
        """Whether they can all start a chunk now. Admission has reserved the pages of this kind."""
        return True

    def can_undo(self, start: int) -> bool:
        """Whether a chunk that starts at this position can be dropped, and its rows run again."""
        return True

    def grow(self, request: Request, tokens: int) -> None:
        pages = self.tables[request].pages
        pages += (self.pool.take() for _ in range(pages_for(tokens) - len(pages)))

    def prepare(self, request: Request, rows: Rows) -> None:
        """A task with these rows is about to be sent, and its chunk has grown already."""

    def unmapped(self, request: Request, length: int) -> list[int]:
        """Return the table's entries from `mapped` up to `length`, as the workers should have them."""
        table = self.tables[request]
        return table.pages[table.mapped : length]

    def roll_back(self, request: Request, room: int) -> None:
        """A position can be written again, so only the pages past `room` tokens need go."""
        self.tables[request].cut(pages_for(room), self.pool)

    def publish(self, request: Request) -> None:
        """Cache the pages that are planned in full and whose tokens are known."""
        table = self.tables[request]
        for index in range(table.published, min(request.planned, request.length) // PAGE_TOKENS):
            self.cache(request, index)
            table.published = index + 1

    def cache(self, request: Request, index: int) -> None:
        """The request gets its twin in exchange, if the cache has one."""
        table = self.tables[request]
        page = self.pool.publish(request.page_key(index), table.pages[index])
        if page != table.pages[index]:
            table.pages[index], table.mapped = page, min(table.mapped, index)

    def pass_to(self, request: Request, position: int) -> None:
        """No row before this position will run again. This kind keeps its pages all the same."""

    def release(self, request: Request) -> None:
        self.releasing.append(self.tables.pop(request).pages)

    def settle(self) -> None:
        """Return some of the released pages, newest first, so that a huge request's end stalls nobody."""
        for _ in range(_PAGES_PER_SETTLING):
            while self.releasing and not self.releasing[-1]:
                self.releasing.pop()
            if not self.releasing:
                return
            self.pool.release(self.releasing[-1].pop())
