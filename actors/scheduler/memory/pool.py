"""The pages of one state group. Each is free, in use, or held only by the cache."""

from collections import OrderedDict
from collections.abc import Iterator

GONE = -1
"""A table has this in place of a page that it has let go."""


class PagePool:
    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))
        self.holders = [0] * size
        self.idle: OrderedDict[int, None] = OrderedDict()
        """These pages are cached and nobody holds them. The least recently used comes first."""
        self.unsaved: OrderedDict[int, None] = OrderedDict()
        """These idle pages are not cold, and have yet to be offered to host memory. They are in the same order."""
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def has(self, key: bytes) -> bool:
        return key in self._pages

    def page_of(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def key_of(self, page: int) -> bytes:
        return self._keys[page]

    def is_held(self, key: bytes) -> bool:
        return key in self._pages and self.holders[self._pages[key]] > 0

    def giving_way(self) -> Iterator[int]:
        """Yield the idle pages, in the order in which they would be taken."""
        return iter(self.idle)

    def _leave_idle(self, page: int) -> None:
        self.idle.pop(page, None)
        self.unsaved.pop(page, None)

    def take(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page = next(self.giving_way())
            self._leave_idle(page)
            del self._pages[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def next_to_save(self, ahead: int) -> int | None:
        """Return a page to offer to host memory, until so many can be taken before one that was not offered."""
        if self.unsaved and self.available - len(self.unsaved) < ahead:
            return self.unsaved.popitem(last=False)[0]
        return None

    def share(self, key: bytes) -> int:
        page = self._pages[key]
        self._leave_idle(page)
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
            if not is_cold:
                self.unsaved[page] = None
        else:
            self.free.append(page)
