"""Cutting prompts into chunks of rows, and chunks into slices of layers."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.cost import Costs, work_of
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

_OVERHEAD_FACTOR = 1.5  # A layer may always take this much longer than it would for one row.
_RECUT_FACTOR = 1.5


@dataclass(eq=False)
class Chunk:
    """Rows that pass through the layers together. Between slices, their activations are parked."""

    members: dict[Request, Rows]
    next_layer: int = 0

    @property
    def rows(self) -> int:
        return sum(group.count for group in self.members.values())


@dataclass(frozen=True)
class ChunkLimits:
    layer_seconds: float
    longest_layer_seconds: float
    """A layer may take this long where a shorter one would waste the device."""
    shared_seconds: float
    """Other prompts join a chunk only while all its layers together take no longer."""


class Chunks:
    def __init__(self, settings: SchedulerSettings, machine: Machine, costs: Costs) -> None:
        self._settings, self._layers, self._efficient_rows = settings, machine.layers, costs.efficient_rows
        self.machine, self.cost = machine, costs.slices
        self.parked: dict[Request, Chunk] = {}

    def seconds(self, groups: Iterable[Rows], layers: int = 1, *, finishing: bool = False) -> float:
        """This assumes that every layer is as slow as the slowest."""
        return self.cost.seconds(work_of(groups, layers, finishing=finishing))

    def span_seconds(
        self, groups: Iterable[Rows], first: int, end: int, *, may_finish: bool = False
    ) -> float:
        return self.cost.seconds(self.machine.slice_work(groups, first, end, may_finish=may_finish))

    def remaining_seconds(self, request: Request) -> float:
        total = self.span_seconds(
            [_next_rows(request, request.prefill_end - request.planned)], 0, self._layers
        )
        chunk = self.parked.get(request)
        return total - self.span_seconds([chunk.members[request]], 0, chunk.next_layer) if chunk else total

    def best(
        self, ranked: Sequence[Request], limits: ChunkLimits, discard: Callable[[Request], None]
    ) -> Chunk:
        """Return the chunk that the first prompt needs next. With no room to park it, one under way goes on."""
        for request in (ranked[0], *(other for other in ranked if other in self.parked)):
            first = self._leader_of(request, ranked)
            if first in self.parked and self._has_outgrown(self.parked[first], limits):
                for member in list(self.parked[first].members):
                    discard(member)
            others = (other for other in ranked if other is not first)
            if chunk := self.parked.get(first) or self._propose(first, others, limits):
                return chunk
        raise AssertionError("with nothing parked, any chunk has room")

    def _leader_of(self, request: Request, prompts: Sequence[Request]) -> Request:
        """Return the request, or another that is already computing the page it needs next."""
        index = request.planned // PAGE_TOKENS
        if request in self.parked or not self._settings.prefix_cache or index >= request.reusable_pages:
            return request
        twins = [other for other in prompts if _next_page(other) == request.page_key(index)]
        return max(
            twins, key=lambda other: (other in self.parked, other.planned, other.next_tile, other is request)
        )

    def _has_outgrown(self, chunk: Chunk, limits: ChunkLimits) -> bool:
        """Whether the limits have tightened so much that the chunk must be cut again."""
        deepest = max(chunk.members, key=lambda request: request.planned)
        longest = max(limits.longest_layer_seconds, self._shortest_layer(deepest))
        return self.seconds(chunk.members.values()) > _RECUT_FACTOR * longest

    def _propose(self, first: Request, others: Iterable[Request], limits: ChunkLimits) -> Chunk | None:
        """Make a chunk for `first` and those of `others` that fit whole, or None if it could not be parked."""
        layer_limit = self._layer_limit(first, limits)
        chunk = Chunk({first: self._largest_rows(first, layer_limit)})
        room = self._settings.parked_rows - sum(
            each.members[held].count for held, each in self.parked.items()
        )
        # The last chunk's worth of room is kept for prompts that one chunk finishes.
        if chunk.rows > room - (0 if chunk.members[first].sample else self._settings.max_num_batched_tokens):
            return None
        room = min(room, self._settings.max_num_batched_tokens)
        layer_limit = min(layer_limit, limits.shared_seconds / self._layers)
        for other in (other for other in others if _may_join(other)):
            rows = _next_rows(other, other.prefill_end - other.planned)
            if rows.count > min(room - chunk.rows, self._row_cap(other)) or other in self.parked:
                break
            if self.seconds([*chunk.members.values(), rows]) > layer_limit:
                break
            if not self._is_computed_by(other, [*chunk.members, *self.parked]):
                chunk.members[other] = rows
        return chunk

    def _is_computed_by(self, request: Request, others: Sequence[Request]) -> bool:
        if not self._settings.prefix_cache or request.planned // PAGE_TOKENS >= request.reusable_pages:
            return False
        return _next_page(request) in map(_next_page, others)

    def _shortest_layer(self, request: Request) -> float:
        return _OVERHEAD_FACTOR * self.seconds([_next_rows(request, 1)])

    def _layer_limit(self, request: Request, limits: ChunkLimits) -> float:
        efficient = self.seconds([_next_rows(request, self._efficient_rows)])
        affordable = min(efficient, limits.longest_layer_seconds)
        return max(limits.layer_seconds, affordable, self._shortest_layer(request))

    def _row_cap(self, request: Request) -> int:
        most = self._settings.max_num_batched_tokens
        cap = min(most, self._settings.long_prefill_token_threshold or most, request.longest_chunk)
        return min(cap, MAX_SCORED_ROWS) if request.is_scoring else cap

    def _largest_rows(self, request: Request, layer_limit: float) -> Rows:
        def longest_layer(count: int) -> float:
            return self.seconds([_next_rows(request, count)], finishing=request.is_scoring)

        remaining = request.prefill_end - request.planned
        counts = range(1, min(remaining, self._row_cap(request)) + 1)
        count = max(1, bisect_right(counts, layer_limit, key=longest_layer))
        past_page = (request.planned + count) % PAGE_TOKENS
        if past_page < count < remaining:
            count -= past_page  # Whole pages survive a cancel.
        return _next_rows(request, count)

    def slice_end(self, chunk: Chunk, seconds: float) -> int:
        """Return the layer before which a slice of about `seconds` stops. It takes at least one."""

        def taken(end: int) -> float:
            return self.span_seconds(chunk.members.values(), chunk.next_layer, end, may_finish=True)

        ends = range(chunk.next_layer + 1, self._layers + 1)
        return chunk.next_layer + max(1, bisect_right(ends, seconds, key=taken))

    def advance(self, chunk: Chunk, end_layer: int) -> None:
        chunk.next_layer = end_layer
        for request in chunk.members:
            if end_layer < self._layers:
                self.parked[request] = chunk
            else:
                self.parked.pop(request, None)

    def withdraw(self, request: Request) -> bool:
        """Take a request's rows out of their chunk, and say whether it had any parked."""
        chunk = self.parked.pop(request, None)
        if chunk:
            del chunk.members[request]
        return chunk is not None


def _may_join(request: Request) -> bool:
    return not request.is_scoring and request.encoded_until == request.prefill_end


def _next_rows(request: Request, count: int) -> Rows:
    is_last = request.planned + count == request.prefill_end
    return Rows(request.slot, request.planned, count, is_last, count - is_last if request.is_scoring else 0)


def _next_page(request: Request) -> bytes:
    """Return the key of the page that it computes next, or nothing if the prompt does not fill that page."""
    return request.page_key(request.planned // PAGE_TOKENS)
