"""Bringing a prompt's pages back from the tiers, before its prefill starts.

The pages go into the request's table, past its progress, and into the prefix cache as they arrive. Then the request
lets go of them and takes an ordinary cache hit. So whatever fails on the way only makes that hit shorter, and the
restore is planned again from there.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.memory.pool import GONE
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.tiers.choosing import Choice, choose, tier_with
from tf_actor.actors.scheduler.tiers.saving import HostSaving
from tf_actor.actors.scheduler.tiers.tier import Tier
from tf_actor.protocol.messages.to_coordinator import Moved
from tf_actor.protocol.messages.to_worker import Abandon, Restore
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.tiers import TierName

_BATCHES_IN_FLIGHT = 2  # The tier never waits for rank 0, and requests take turns at it.
_BATCH_BYTES, _MOST_PAGES = 256 * 2**20, 512


@dataclass(eq=False)
class _Batch:
    order: Restore
    tier: Tier
    group: int
    first: int
    moved: Moved | None = None


@dataclass(eq=False)
class _Plan:
    first: int
    choice: Choice
    group: int = 0
    """It has yet to send for pages of this group, and of those after it."""
    sent: deque[_Batch] = field(default_factory=deque)
    arrived: Counter[TierName] = field(default_factory=Counter)
    """So many pages of the first group came from each tier."""
    window_from: Tier | None = None


class Restoring:
    def __init__(
        self,
        tiers: Sequence[Tier],
        memory: Memory,
        chunks: Chunks,
        tickets: Iterator[int],
        host_saving: HostSaving | None,
        restored_tokens: Counter[TierName],
    ) -> None:
        """It adds to `restored_tokens`, which outlives the workers."""
        self._tiers, self._memory, self._chunks, self._tickets = tiers, memory, chunks, tickets
        self._host_saving, self._restored_tokens = host_saving, restored_tokens
        self._plans: dict[Request, _Plan] = {}
        self._most: dict[Request, int] = {}
        """It has every request that is being restored, with the most pages that its hit may come to."""
        self.commands: list[Restore | Abandon] = []

    def reach(self, request: Request) -> int:
        """Return how many of its pages would not be computed."""
        return self._choose(request, self._memory.cached_pages(request), request.reusable_pages).end

    def _choose(self, request: Request, first: int, most: int) -> Choice:
        return choose(request, first, most, self._tiers, self._memory, self._chunks)

    def open(self, request: Request) -> None:
        if self._tiers:
            self._most[request] = request.reusable_pages

    def withdraw(self, request: Request) -> None:
        self._drop_plan(request)
        self._most.pop(request, None)

    def _drop_plan(self, request: Request) -> None:
        if plan := self._plans.pop(request, None):
            for batch in (batch for batch in plan.sent if batch.moved is None):
                self.commands.append(Abandon(batch.order.ticket))
                batch.tier.reading[batch.group] -= len(batch.order.entries)
        request.restoration.is_under_way, request.restoration.reached = False, 0

    def note_answer(self, ticket: int, moved: Moved) -> tuple[Request, Tier] | None:
        """Return whose it is, unless it was abandoned."""
        for request, plan in self._plans.items():
            for batch in (batch for batch in plan.sent if batch.order.ticket == ticket):
                batch.moved = moved
                batch.tier.reading[batch.group] -= len(batch.order.entries)
                batch.tier.note_read(batch.group, moved)
                return request, batch.tier
        return None

    def advance(self, after_hit: Callable[[Request], None]) -> None:
        """`after_hit` may evict the request. A hit that is shorter than planned needs more pages than were kept."""
        for request in list(self._most):
            while request in self._most and (plan := self._plans.get(request) or self._plan(request)):
                if self._receive(request, plan) and self._send(request, plan):
                    break
                self._take_hit(request, plan)
                after_hit(request)

    def _plan(self, request: Request) -> _Plan | None:
        """There is none while another request restores the same pages, or once no more are worth it."""
        self._memory.adopt(request)
        first = request.planned // PAGE_TOKENS
        choice = self._choose(request, first, self._most[request])
        if choice.end <= first:
            self.withdraw(request)
            return None
        request.restoration.is_under_way = True
        if self._is_on_its_way(request, choice.end):
            return None
        self._protect(request, first, choice)
        return self._plans.setdefault(request, _Plan(first, choice))

    def _protect(self, request: Request, first: int, choice: Choice) -> None:
        """The pages that it takes push others into host memory, which must not push out those it has yet to read."""
        for number, group in enumerate(self._memory.groups):
            group.expect_hit(request, choice.end)
            if self._host_saving:
                pages = range(max(first, group.first_needed(choice.end * PAGE_TOKENS)), choice.end)
                self._host_saving.keep(number, map(request.page_key, reversed(pages)))

    def _is_on_its_way(self, request: Request, end: int) -> bool:
        """Whether another request is restoring the first page that the device lacks of this one."""
        group = self._memory.groups[0]
        index = group.hit_end(request, end, group.pool.has)
        return any(
            index < min(end, plan.choice.end) and other.page_key(index) == request.page_key(index)
            for other, plan in self._plans.items()
        )

    def _receive(self, request: Request, plan: _Plan) -> bool:
        """Cache what has arrived, in order. Return whether all that was answered did."""
        while plan.sent and (moved := plan.sent[0].moved):
            batch = plan.sent.popleft()
            group, end = self._memory.groups[batch.group], batch.first + moved.entries
            for index in range(batch.first, end):
                group.cache(request, index)
            if batch.tier.name == "host":  # The device has them now, and will offer them again.
                for name in batch.order.entries[: moved.entries]:
                    batch.tier.demote(name)
            if batch.group == 0:
                plan.arrived[batch.tier.name] += moved.entries
                request.restoration.reached = end * PAGE_TOKENS
            if moved.entries < len(batch.order.entries):
                if moved.trouble == "lost":
                    self._forget(request, batch, range(end, plan.choice.end))
                elif moved.trouble == "stuck":  # The request computes the rest.
                    self._most[request] = 0
                return False
        return True

    def _forget(self, request: Request, batch: _Batch, pages: range) -> None:
        """The entries after a lost one may be no better, and are written anew once they have been computed."""
        names = (batch.tier.name_of(batch.group, request.page_key(index), request.owner) for index in pages)
        for name in filter(batch.tier.has, names):
            batch.tier.drop(name)

    def _send(self, request: Request, plan: _Plan) -> bool:
        """Ask for more pages. Return whether there is something to wait for."""
        while plan.group < len(self._memory.groups) and len(plan.sent) < _BATCHES_IN_FLIGHT:
            group = self._memory.groups[plan.group]
            pages = group.tables[request].pages
            pages += [GONE] * (group.first_needed(plan.choice.end * PAGE_TOKENS) - len(pages))
            if len(pages) == plan.choice.end:
                plan.group += 1
            elif group.is_bounded and not self._may_hold_window(plan):
                return True
            elif group.pool.has(key := request.page_key(len(pages))):
                if plan.sent:  # Whoever holds a cached page must hold those before it.
                    return True
                pages.append(group.pool.share(key))
            elif (tier := tier_with(request, plan.group, key, plan.choice.tiers)) is None:
                if not group.is_bounded:
                    self._most[request] = len(pages)
                return bool(plan.sent)
            elif not self._send_batch(request, plan, tier):
                return True
        return bool(plan.sent)

    def _may_hold_window(self, plan: _Plan) -> bool:
        """The pool has room for one more window for each tier."""
        slowest = plan.choice.tiers[-1]
        if not plan.sent and all(other.window_from is not slowest for other in self._plans.values()):
            plan.window_from = slowest
        return plan.window_from is not None

    def _send_batch(self, request: Request, plan: _Plan, tier: Tier) -> bool:
        group = self._memory.groups[plan.group]
        pool, pages = group.pool, group.tables[request].pages
        most = min(_MOST_PAGES, -(-_BATCH_BYTES // tier.entry_bytes[plan.group]))
        count = min(most, plan.choice.end - len(pages), pool.available if group.is_sparse else most)
        if self._host_saving:
            count = self._host_saving.room_for(plan.group, count)
        names = []
        for key in map(request.page_key, range(len(pages), len(pages) + count)):
            if pool.has(key) or tier_with(request, plan.group, key, plan.choice.tiers) is not tier:
                break
            names.append(tier.name_of(plan.group, key, request.owner))
        if names:
            order = Restore(next(self._tickets), tier.name, names, [pool.take() for _ in names])
            plan.sent.append(_Batch(order, tier, plan.group, len(pages)))
            pages += order.pages
            tier.reading[plan.group] += len(names)
            self.commands.append(order)
        return bool(names)

    def _take_hit(self, request: Request, plan: _Plan) -> None:
        self._drop_plan(request)
        for group in self._memory.groups:
            group.tables[request].cut(plan.first, group.pool)
        self._memory.adopt(request)
        gained = request.planned - plan.first * PAGE_TOKENS
        for tier, pages in plan.arrived.items():
            tokens = min(gained, pages * PAGE_TOKENS)
            self._restored_tokens[tier] += tokens
            request.restoration.tokens[tier] += tokens if request.run == 1 else 0
            gained -= tokens
