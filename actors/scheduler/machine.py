"""What the scheduler knows of the workers and their model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tf_actor.actors.scheduler.cost import Amounts, Work
from tf_actor.protocol.families.drafting import Seating
from tf_actor.protocol.families.state import Paged, StateGroup, pool_pages
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.protocol.steps import LAYER_STEPS, stretches

_NO_RIDERS = Amounts()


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
    expert_share: float = 0.0
    """One row is routed to this share of a layer's experts, if it has any."""
    slots: int = 0
    """The workers made room for so many, before the number of streams was chosen."""
    drafter: Seating | None = None

    @cached_property
    def depth_before(self) -> list[float]:
        """For each layer, this says how much those before it count in the costs that grow with the context."""
        return list(accumulate(self.depth_shares or [1.0] * self.layers, initial=0.0))

    @cached_property
    def steps(self) -> range:
        return range(self.layers * LAYER_STEPS)

    def _experts_read(self, rows: float) -> float:
        share: float = 1 - (1 - self.expert_share) ** rows
        return share

    def slice_work(
        self, groups: Collection[Rows], steps: range, riders: Amounts = _NO_RIDERS, *, may_finish: bool = True
    ) -> Work:
        """Riders pass every layer, so beside them a chunk reads no weights but those of further experts."""
        layers, depths = self.layers, self.depth_before
        attentions = mlps = layers * (riders.rows > 0)
        attention_rows = mlp_rows = layers * riders.rows
        pairs, keys, outputs = depths[-1] * riders.pairs, depths[-1] * riders.keys, riders.outputs
        experts = layers * self._experts_read(riders.rows)
        for stretch in stretches(steps):
            own = Amounts.of([group.in_bands(stretch.bands) for group in groups])
            attending, mlp_count = stretch.attention_layers, len(stretch.mlp_layers)
            if own.rows and not riders.rows:
                attentions, mlps = attentions + len(attending), mlps + mlp_count
            experts += mlp_count * (
                self._experts_read(riders.rows + own.rows) - self._experts_read(riders.rows)
            )
            attention_rows += len(attending) * own.rows
            mlp_rows += mlp_count * own.rows
            depth = depths[attending.stop] - depths[attending.start]
            pairs, keys = pairs + depth * own.pairs, keys + depth * own.keys
            if may_finish and stretch.halves.stop == 2 * layers:
                outputs += own.outputs
        return Work(1, attentions, mlps, experts, attention_rows, mlp_rows, pairs, keys, outputs > 0, outputs)

    def round_work(self, groups: Iterable[Rows]) -> Work:
        return self.slice_work((), range(0), Amounts.of(groups))

    def pool_pages(self, settings: SchedulerSettings) -> list[int]:
        rows = settings.parked_rows + settings.max_num_batched_tokens
        return pool_pages(self.state_groups, self.pages, max(self.slots, settings.slots), rows)
