"""A simulated worker's tiers. A transfer takes effect only as it ends, so one that should have been abandoned
copies the wrong page, or spoils one.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tf_actor.actors.simulator.contents import Blank
from tf_actor.actors.simulator.violations import require
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_worker import Abandon, Restore, Save, Transfer
from tf_actor.protocol.tiers import RESTORE_SECONDS, STUCK_SECONDS, Storage, TierName, group_in


@dataclass
class SimulatedTier:
    name: TierName
    limit: int
    entry_bytes: tuple[int, ...]
    bytes_a_second: float
    fault_rate: float = 0.0
    """This share of its transfers meets a fault."""
    entries: dict[bytes, list[int]] = field(default_factory=dict)
    """The least recently used comes first."""
    size: int = 0

    def put(self, name: bytes, cells: list[int]) -> None:
        self.drop(name)
        self.entries[name] = cells
        self.size += self.entry_bytes[group_in(name)]
        require(self.size <= self.limit, "a tier stays within its limit")

    def drop(self, name: bytes) -> None:
        if self.entries.pop(name, None) is not None:
            self.size -= self.entry_bytes[group_in(name)]

    def seconds(self, names: Sequence[bytes]) -> float:
        return sum(self.entry_bytes[group_in(name)] for name in names) / self.bytes_a_second


class SimulatedStorage:
    def __init__(self, tiers: Sequence[SimulatedTier], memory: Blank, rng: random.Random) -> None:
        self._tiers, self._memory, self._rng = {tier.name: tier for tier in tiers}, memory, rng
        self._under_way: dict[int, tuple[Transfer, Moved]] = {}
        self._free_at: dict[tuple[TierName, type], float] = {}
        self.faults: Counter[str] = Counter()

    def describe(self) -> list[Storage]:
        return [
            Storage(each.name, each.limit, each.entry_bytes, [*each.entries]) for each in self._tiers.values()
        ]

    def crash(self) -> None:
        self._under_way.clear()
        self._free_at.clear()
        if host := self._tiers.get("host"):
            host.entries, host.size = {}, 0

    def start(self, order: Transfer, earliest: float) -> float:
        """Return when it ends. Each tier reads in one line, and writes in another."""
        tier, lane = self._tiers[order.tier], (order.tier, type(order))
        is_faulty = order.entries and self._rng.random() < tier.fault_rate
        moved = self._fault(order, tier) if is_faulty else self._without_fault(order, tier)
        self._under_way[order.ticket] = order, moved
        self._free_at[lane] = max(earliest, self._free_at.get(lane, 0.0)) + moved.seconds
        return self._free_at[lane]

    def _without_fault(self, order: Transfer, tier: SimulatedTier) -> Moved:
        copied = [name for name, page in zip(order.entries, order.pages, strict=True) if page is not None]
        count, seconds = len(order.entries), tier.seconds(copied)
        if isinstance(order, Restore) and seconds > RESTORE_SECONDS:
            count = 1 + int((count - 1) * RESTORE_SECONDS / seconds)
            seconds = tier.seconds(copied[:count])
        return Moved(count, seconds)

    def _fault(self, order: Transfer, tier: SimulatedTier) -> Moved:
        at = self._rng.randrange(len(order.entries))
        fault = self._rng.choice(["full", "slow", "lost"] if isinstance(order, Save) else ["damaged", "late"])
        self.faults[f"faults of a tier: {fault}"] += 1
        if fault == "lost" and tier.entries:
            tier.drop(self._rng.choice(list(tier.entries)))
        if fault in ("lost", "slow"):
            return Moved(len(order.entries), STUCK_SECONDS * (fault == "slow"))
        if fault == "late":
            return Moved(at, STUCK_SECONDS, "stuck", fault)
        return Moved(at, 0.0, "full" if fault == "full" else "lost", fault)

    def abandon(self, order: Abandon) -> None:
        if order.ticket in self._under_way:
            transfer, moved = self._under_way[order.ticket]
            skipping = replace(moved, skipped=moved.skipped.union(order.entries))
            self._under_way[order.ticket] = transfer, skipping if isinstance(transfer, Save) else Moved(0)

    def pages_being_restored(self) -> Iterator[tuple[int, int]]:
        """Yield each one's group and number."""
        for order, moved in self._under_way.values():
            if isinstance(order, Restore):
                yield from zip(map(group_in, order.entries[: moved.entries]), order.pages, strict=False)

    def finish(self, ticket: int) -> Moved | None:
        """Return None if the ticket is no transfer's."""
        if ticket not in self._under_way:
            return None
        order, moved = self._under_way.pop(ticket)
        tier = self._tiers[order.tier]
        for name in order.dropped if isinstance(order, Save) else ():
            tier.drop(name)
        for count, (name, page) in enumerate(zip(order.entries[: moved.entries], order.pages, strict=False)):
            if page is None and name in tier.entries:
                tier.entries[name] = tier.entries.pop(name)
            elif page is None:
                moved = replace(moved, skipped=moved.skipped | {name})
            elif name in moved.skipped:
                continue
            elif isinstance(order, Save):
                tier.put(name, self._memory.read_page(group_in(name), page))
            elif name in tier.entries:
                self._memory.write_page(group_in(name), page, tier.entries[name])
            else:
                return Moved(count, moved.seconds, "lost", "an entry is missing")
        return moved
