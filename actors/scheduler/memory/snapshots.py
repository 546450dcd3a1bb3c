"""The pool of recurrent states. Its cached pages are few and large, so they give way by worth as well as by age."""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tf_actor.actors.scheduler.memory.pool import PagePool

_SUPERSEDED, _PASSED = 0, -1


@dataclass
class Snapshot:
    end: int
    """It is the state after so many pages."""
    standing: int = _PASSED
    """This is the pool's clock when it was last wanted, plus its worth. The lowest gives way first."""
    is_worth_saving: bool = False
    """Whether host memory gets a copy."""
    is_passing: bool = False
    """It only marks how far a running request has come."""
    is_branch: bool = False
    """It was made where two sequences parted."""
    uses: int = 0

    @property
    def is_shared(self) -> bool:
        """A conversation's next turn is one use, so another shows that prompts branch here."""
        return self.uses + self.is_branch > 1


class SnapshotPool(PagePool):
    """Every stream changes it at every page, and every waiting prompt searches it, so neither visits all of it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.clock = 0
        """So many pages have been computed, in all sequences."""
        self.snapshots: dict[bytes, Snapshot] = {}
        self.on_retired: Callable[[bytes], None] = lambda key: None
        self.ends = Counter[int]()
        """So many of the snapshots end at each place."""
        self._ranks: dict[int, tuple[int, int, int]] = {}
        """Each idle page has its standing, the turn at which it got that, and its own number."""
        self._ranked: list[tuple[int, int, int]] = []
        self._turns = itertools.count()

    def note_cached(self, key: bytes, end: int) -> None:
        if key not in self.snapshots:
            self.snapshots[key] = Snapshot(end)
            self.ends[end] += 1

    def giving_way(self) -> Iterator[int]:
        return (page for _, _, page in self._ranked)

    def _leave_idle(self, page: int) -> None:
        super()._leave_idle(page)
        self._unrank(page)

    def _unrank(self, page: int) -> None:
        if rank := self._ranks.pop(page, None):
            del self._ranked[bisect_left(self._ranked, rank)]

    def take(self) -> int:
        if not self.free:
            self.ends[self.snapshots.pop(self.key_of(next(self.giving_way()))).end] -= 1
        return super().take()

    def would_yield_to(self, worth: int) -> bool:
        """Whether the page that `take` gives holds nothing better."""
        return bool(self.free) or self._ranked[0][0] <= self.clock + worth

    def release(self, page: int, *, is_cold: bool = False) -> None:
        super().release(page)
        if page in self.idle:
            self._note_change(self.key_of(page))

    def rate(self, key: bytes, worth: int, *, is_worth_saving: bool) -> None:
        snapshot = self.snapshots[key]
        snapshot.standing, snapshot.is_worth_saving = self.clock + worth, is_worth_saving
        self._note_change(key)

    def worth_left(self, key: bytes) -> int:
        return self.snapshots[key].standing - self.clock

    def retire(self, key: bytes) -> None:
        """It stays cached, but is among the first to give way."""
        snapshot = self.snapshots[key]
        snapshot.standing, snapshot.is_worth_saving = _PASSED if snapshot.is_passing else _SUPERSEDED, False
        self.on_retired(key)
        self._note_change(key)

    def _note_change(self, key: bytes) -> None:
        if (page := self.page_of(key)) is None or page not in self.idle:
            return
        self._unrank(page)
        self._ranks[page] = self.snapshots[key].standing, next(self._turns), page
        insort(self._ranked, self._ranks[page])
        if self.snapshots[key].is_worth_saving:
            self.unsaved[page] = None
        else:
            self.unsaved.pop(page, None)

    def next_to_save(self, ahead: int) -> int | None:
        """Prompts that arrive together may take most of the pool at once, so a snapshot is offered without delay."""
        return self.unsaved.popitem(last=False)[0] if self.unsaved else None
