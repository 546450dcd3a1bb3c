"""Rank 0's index of one tier, and what it has learnt of the tier's speed."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable

from tf_actor.protocol.messages.to_admin import TierStats
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.tiers import MAX_ENTRIES, Storage, TierName, entry_name, group_in

_BYTES_A_SECOND: dict[TierName, float] = {"host": 8e9, "disk": 1.5e9}
"""A tier is taken to be this fast until it proves slower."""
_ENTRY_OVERHEAD_BYTES = 32 * 1024  # Finding an entry takes about as long as reading so much.
_SHED_SHARE = 0.05
_TELLING_SECONDS = 0.1  # A moment's delay makes a shorter transfer many times as long.
_HALF_LIFE_SECONDS = 30.0  # A tier that is too slow to be used would never show that it has recovered.


class Tier:
    def __init__(self, storage: Storage) -> None:
        self.name, self.limit, self.entry_bytes = storage.tier, storage.limit, storage.entry_bytes
        groups = len(self.entry_bytes)
        self._entries = OrderedDict.fromkeys(name for name in storage.entries if group_in(name) < groups)
        """The least recently used comes first."""
        self.writing: set[bytes] = set()
        """These of the entries cannot be read yet."""
        self.dropped = deque(
            [*storage.strays, *(name for name in storage.entries if group_in(name) >= groups)]
        )
        """The workers have yet to delete these."""
        self._bytes = sum(self.entry_bytes[group_in(name)] for name in self._entries)
        self.reading: Counter[int] = Counter()
        """Restores have asked for so many entries of each group, and not yet been answered."""
        self._slowdown, self._aged_at = 1.0, 0.0
        self.make_room(0)

    def name_of(self, group: int, key: bytes, owner: bytes) -> bytes:
        return entry_name(group, key, owner if self.name == "disk" else b"")

    def has(self, name: bytes) -> bool:
        return name in self._entries and name not in self.writing

    def extend(self, has: Callable[[bytes], bool], group: int, owner: bytes) -> Callable[[bytes], bool]:
        """Add its entries to a test of keys. The search for a snapshot may try thousands, so this is kept quick."""
        bare, entries, writing = self.name_of(group, b"", owner), self._entries, self.writing
        around = bare[:1], bare[1:]
        return lambda key: ((name := key.join(around)) in entries and name not in writing) or has(key)

    def touch(self, name: bytes) -> bool:
        """Return whether it is there, or being written."""
        if is_there := name in self._entries:
            self._entries.move_to_end(name)
        return is_there

    def demote(self, name: bytes) -> None:
        if name in self._entries:
            self._entries.move_to_end(name, last=False)

    def make_room(self, size: int) -> bool:
        """It cannot, if an entry that is being written would have to go."""
        while self._bytes + size > self.limit or len(self._entries) + bool(size) > MAX_ENTRIES:
            if not self._entries or (oldest := next(iter(self._entries))) in self.writing:
                return False
            self.drop(oldest)
        return True

    def shed(self) -> None:
        """Its disk is full before its limit, so the oldest entries make room for newer ones."""
        self.make_room(self.limit - int((1 - _SHED_SHARE) * self._bytes))

    def add(self, name: bytes) -> None:
        self._entries[name] = None
        self.writing.add(name)
        self._bytes += self.entry_bytes[group_in(name)]

    def drop(self, name: bytes) -> None:
        del self._entries[name]
        self._bytes -= self.entry_bytes[group_in(name)]
        self.dropped.append(name)

    @property
    def pages(self) -> int:
        """It has room for so many of the first group's."""
        return min(self.limit // self.entry_bytes[0], MAX_ENTRIES)

    def read_seconds(self, group: int) -> float:
        """Return how long restoring one entry should take."""
        return self._slowdown * self._usual_seconds(group)

    @property
    def backlog_seconds(self) -> float:
        return sum(count * self.read_seconds(group) for group, count in self.reading.items())

    def _usual_seconds(self, group: int) -> float:
        return (self.entry_bytes[group] + _ENTRY_OVERHEAD_BYTES) / _BYTES_A_SECOND[self.name]

    def note_read(self, group: int, moved: Moved) -> None:
        """A tier that has become slower is believed at once, so that nobody else waits for it."""
        if moved.seconds >= _TELLING_SECONDS:
            slowdown = moved.seconds / max(1, moved.entries) / self._usual_seconds(group)
            self._slowdown = max(slowdown, (self._slowdown + slowdown) / 2)

    def age(self, now: float) -> None:
        self._slowdown = 1 + (self._slowdown - 1) * 0.5 ** ((now - self._aged_at) / _HALF_LIFE_SECONDS)
        self._aged_at = now

    def stats(self, restored_tokens: int, failures: int, saving: bool) -> TierStats:
        return TierStats(len(self._entries), self._bytes, self.limit, restored_tokens, failures, saving)
