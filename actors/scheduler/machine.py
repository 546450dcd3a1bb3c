"""What the scheduler knows of the workers and their model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tf_actor.actors.scheduler.cost import Work, work_of
from tf_actor.protocol.families.spec import Vision
from tf_actor.protocol.families.state import Paged, StateGroup, pool_pages
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.settings import SchedulerSettings


@dataclass(frozen=True)
class Machine:
    """`ModelSpec` explains the fields that follow `context`."""

    layers: int
    pages: int
    context: int
    state_groups: tuple[StateGroup, ...] = (Paged(),)
    vision: Vision | None = None
    vocabulary: int = 1
    reads_inputs: bool = False
    depth_shares: tuple[float, ...] = ()

    @cached_property
    def depth_before(self) -> list[float]:
        """For each layer, this says how much those before it count in the costs that grow with the context."""
        return list(accumulate(self.depth_shares or [1.0] * self.layers, initial=0.0))

    def slice_work(self, groups: Iterable[Rows], first: int, end: int, *, may_finish: bool = True) -> Work:
        deep = self.depth_before[end] - self.depth_before[first]
        return work_of(groups, end - first, finishing=may_finish and end == self.layers, deep_layers=deep)

    def round_work(self, groups: Iterable[Rows]) -> Work:
        return work_of(groups, self.layers, finishing=True)

    def pool_pages(self, settings: SchedulerSettings) -> list[int]:
        rows = settings.parked_rows + settings.max_num_batched_tokens
        return pool_pages(self.state_groups, self.pages, settings.parallel, rows)
