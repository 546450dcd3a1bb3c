"""What all drafters share: their seats' pages, and drawing guesses with the target's own noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tf_actor.protocol.families.state import LONGEST_DRAFT, Recurrent, StateGroup
from tf_actor.protocol.messages.to_worker import Load, Reading, Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Batch, Draws, Kernels, PagedCache
from tf_actor.workers.sampler import Sampler

_MOST_REPLAYED_ROWS = 128


class Drafter(ABC):
    def __init__(
        self,
        kernels: Kernels,
        load: Load,
        sampler: Sampler,
        make_pages: Callable[[Kernels, StateGroup, int], Tensor],
    ) -> None:
        """`load` is the drafter's own, whose slots are its seats. The sampler is the target's."""
        self._kernels, self._load = kernels, load
        self._caches = [self._make_cache(group, make_pages) for group in load.spec.state_groups]
        self._tokens = sampler.state.tokens
        # A grammar's masks follow from the guesses, so the guesses go without.
        self._state = replace(sampler.state, allowed=torch.full_like(sampler.state.allowed, -1))
        self._draws = Draws(*map(torch.empty_like, (sampler.draws.tokens, sampler.draws.logprobs)))
        self._in_slots = BatchBuffers(kernels, load.max_rows)
        self._padding = Reading(len(self._tokens) - 1, load.slots, origin=0, start=0, count=1)
        self._padding_room = min(load.context, self._tokens.shape[1] - 1)
        """A rehearsal's positions must lie both in a seat and among a slot's tokens."""
        self._most_replayed_rows = 0 if load.enforce_eager else min(_MOST_REPLAYED_ROWS, load.max_rows)

    def _make_cache(
        self, group: StateGroup, make_pages: Callable[[Kernels, StateGroup, int], Tensor]
    ) -> PagedCache:
        """Each seat owns its pages. The rows that pad a pass have one more."""
        seats, entries = self._load.slots, pages_for(self._load.context)
        each = 1 if isinstance(group, Recurrent) else entries
        table = (torch.arange(seats + 1)[:, None] * each + torch.arange(entries) % each).clamp(
            max=seats * each
        )
        return PagedCache(
            make_pages(self._kernels, group, seats * each + 1), table.to(self._kernels.device, torch.int32)
        )

    @abstractmethod
    def run(self, readings: Sequence[Reading]) -> None:
        """Queue the readings. Each one's guesses follow its last token among its slot's."""

    def warm_up(self) -> None:
        """Compile every kernel variant and make every costly recording, as `Runner.warm_up` does."""
        most = self._load.max_rows
        sizes = {
            *self._kernels.warm_up_rounds(self._most_replayed_rows or most),
            *self._kernels.warm_up_chunks(most),
        }
        for rows in sorted(sizes, reverse=True):
            self._rehearse(rows)

    @abstractmethod
    def _rehearse(self, rows: int) -> None:
        """Run so many rows of padding through every kind of pass."""

    def _padded(self, readings: Sequence[Reading]) -> tuple[list[Reading], bool]:
        """Return whether a recording can serve them too. It serves only runs that are as short as a round's."""
        rows = sum(each.count for each in readings)
        if rows > self._most_replayed_rows or any(each.count > LONGEST_DRAFT + 1 for each in readings):
            return list(readings), False
        size = min(self._kernels.round_rows(rows), self._most_replayed_rows)
        return [*readings, *[self._padding] * (size - rows)], True

    def _key(self, name: str, rows: int, is_replayed: bool) -> Hashable | None:
        return (self, name, rows) if is_replayed else None

    def _draw(self, logits: Tensor, batch: Batch) -> None:
        self._kernels.sample(logits, self._state, batch, self._draws)


def describe(buffers: BatchBuffers, groups: Sequence[Rows], is_replayed: bool) -> Batch:
    return buffers.describe_like_a_round(groups) if is_replayed else buffers.describe(groups, sampling=True)
