"""What Qwen3.5 has besides a Llama's shape."""

from msgspec.structs import replace

from tf_actor.protocol.families.delta import DeltaHeads
from tf_actor.protocol.families.formats import HALF
from tf_actor.protocol.families.sharding import HeadShares
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.state import Paged, Recurrent, StateGroup
from tf_actor.protocol.pages import PAGE_TOKENS

AXES = 3
"""A row's rotary coordinates are time, height and width. Text has the same number on all of them."""


class Qwen35Spec(ModelSpec, frozen=True, kw_only=True):
    """With experts, `intermediate_size` is the width of the shared one."""

    delta: DeltaHeads
    recurrent_layers: tuple[int, ...]
    rotary_axes: tuple[int, ...]
    """The coordinate that each rotated pair of a head's columns follows."""

    def head_spec(self) -> ModelSpec | None:
        experts = self.experts and replace(self.experts, layers=(0,))
        head = replace(self, root="mtp", layers=1, recurrent_layers=(), experts=experts, vision=None)
        return head if self.drafting else None

    @property
    def rotated_width(self) -> int:
        return 2 * len(self.rotary_axes)

    @property
    def depth_shares(self) -> tuple[float, ...]:
        return tuple(float(layer not in self.recurrent_layers) for layer in range(self.layers))

    @property
    def state_groups(self) -> tuple[StateGroup, ...]:
        attending = Paged(tuple(layer for layer in range(self.layers) if layer not in self.recurrent_layers))
        if not self.recurrent_layers:
            return (attending,)
        page = len(attending.layers) * PAGE_TOKENS * 2 * self.key_heads * self.head_width * HALF
        state = len(self.recurrent_layers) * self.delta.state_bytes
        return attending, Recurrent(self.recurrent_layers, weight=-(-state // page))

    def split_heads(self, ranks: int) -> HeadShares:
        self.delta.split(ranks)  # It refuses too many ranks.
        return super().split_heads(ranks)
