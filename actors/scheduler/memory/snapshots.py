"""The pool of recurrent states. Its cached pages are few and large, so they give way by worth as well as by age."""

import itertools
from collections import OrderedDict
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
    """Whether it goes to host memory before it leaves the device."""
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
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.clock = 0
        """So many pages have been computed, in all sequences."""
        self.snapshots: dict[bytes, Snapshot] = {}

    def take(self) -> int:
        if not self.free:
            del self.snapshots[self.key_of(next(iter(self.idle)))]
        return super().take()

    def would_yield_to(self, worth: int) -> bool:
        """Whether the page that `take` gives holds nothing better."""
        return bool(self.free) or self._standing(next(iter(self.idle))) <= self.clock + worth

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
        self._note_change(key)

    def _standing(self, page: int) -> int:
        return self.snapshots[self.key_of(page)].standing

    def _note_change(self, key: bytes) -> None:
        if (page := self.page_of(key)) is None or page not in self.idle:
            return
        self.idle = OrderedDict.fromkeys(sorted(self.idle, key=self._standing))
        if self.snapshots[key].is_worth_saving:
            self.unsaved[page] = None
        else:
            self.unsaved.pop(page, None)

    def next_to_save(self, ahead: int) -> int | None:
        for page in itertools.islice(self.idle, max(0, ahead - len(self.free))):
            if page in self.unsaved:
                del self.unsaved[page]
                return page
        return None
