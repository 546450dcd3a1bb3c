"""The tiers together, as the rest of the scheduler sees them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.tiers.restoring import Restoring
from tf_actor.actors.scheduler.tiers.saving import STUCK_SAVE_SECONDS, DiskSaving, HostSaving, Saving
from tf_actor.actors.scheduler.tiers.tier import Tier
from tf_actor.protocol.messages.to_admin import TierStats
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_worker import SlotCommand
from tf_actor.protocol.tiers import Storage, TierName


class Tiers:
    def __init__(self, memory: Memory, chunks: Chunks, tickets: Iterator[int], chunk_pages: int) -> None:
        self._memory, self._chunks, self._tickets, self._chunk_pages = memory, chunks, tickets, chunk_pages
        self._restored_tokens, self._failures = Counter[TierName](), Counter[TierName]()
        memory.on_cached = self._note_cached
        self.reset(())

    def reset(self, storage: Sequence[Storage]) -> None:
        """New workers have these, the fastest first. No request may be running."""
        memory, tickets = self._memory, self._tickets
        self.all = {each.tier: Tier(each) for each in storage}
        host, disk = self.all.get("host"), self.all.get("disk")
        to_host = HostSaving(host, memory, tickets, self._chunk_pages) if host else None
        self._to_disk = DiskSaving(disk, memory, tickets) if disk else None
        self._savings: list[Saving] = [each for each in (to_host, self._to_disk) if each]
        self._restoring = Restoring(
            list(self.all.values()), memory, self._chunks, tickets, to_host, self._restored_tokens
        )

    def reach(self, request: Request) -> int:
        return self._restoring.reach(request)

    def open(self, request: Request) -> None:
        self._restoring.open(request)

    def _note_cached(self, request: Request, pages: range) -> None:
        if self._to_disk:
            self._to_disk.note_cached(request, pages)

    def release(self, request: Request) -> None:
        """Call this while a running request still has its pages."""
        self._restoring.withdraw(request)
        if self._to_disk:
            self._to_disk.note_release(request)

    def note_answer(self, ticket: int, moved: Moved) -> tuple[Request | None, str]:
        """Return the request that it concerns, if any, and a line for the log if something went wrong."""
        if saving := next((each for each in self._savings if each.sent and each.sent.ticket == ticket), None):
            saving.note_answer(moved)
            return None, self._note_problem(saving.tier, "write to", moved.problem)
        if found := self._restoring.note_answer(ticket, moved):
            return found[0], self._note_problem(found[1], "read from", moved.problem)
        return None, ""

    def _note_problem(self, tier: Tier, action: str, problem: str) -> str:
        self._failures[tier.name] += bool(problem)
        return problem and f"Cannot {action} the {tier.name} cache: {problem}. Replies are not affected."

    def find_stuck_saves(self, now: float) -> Iterator[str]:
        """Yield a line for the log about each, once."""
        for saving in (each for each in self._savings if now > each.is_stuck_after):
            saving.is_stuck_after = math.inf
            yield self._note_problem(
                saving.tier, "write to", f"a write has taken over {STUCK_SAVE_SECONDS} s"
            )

    def restore(self, now: float, after_hit: Callable[[Request], None]) -> None:
        for tier in self.all.values():
            tier.age(now)
        self._restoring.advance(after_hit)

    def commands(self) -> list[SlotCommand]:
        """These must reach the workers before anything that uses a page which has just been taken."""
        restores, self._restoring.commands = self._restoring.commands, []
        return [*(order for saving in self._savings for order in saving.abandon_reused()), *restores]

    def saves(self, now: float) -> list[SlotCommand]:
        """These must follow the tasks that finish their pages."""
        return [order for saving in self._savings for order in saving.next_save(now)]

    @property
    def is_writing_to_disk(self) -> bool:
        return bool(self._to_disk and self._to_disk.sent)

    def stats(self) -> dict[TierName, TierStats]:
        return {
            name: tier.stats(self._restored_tokens[name], self._failures[name], saving.sent is not None)
            for (name, tier), saving in zip(self.all.items(), self._savings, strict=True)
        }
