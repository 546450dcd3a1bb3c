"""One rank's part of a Qwen3.5."""

from collections.abc import Iterator

from tf_actor.protocol.families.footprint import Share
from tf_actor.protocol.families.formats import FLOAT, HALF
from tf_actor.protocol.families.qwen3_5.shape import Qwen35Spec
from tf_actor.protocol.families.state import LONGEST_DRAFT, Recurrent, StateGroup
from tf_actor.protocol.settings import Settings


class Qwen35Share(Share):
    _spec: Qwen35Spec

    def __init__(self, spec: Qwen35Spec, settings: Settings, rank: int) -> None:
        super().__init__(spec, settings, rank)
        self._delta = spec.delta.of_rank(rank, settings.workers.tp)

    def _layer(self, layer: int) -> Iterator[int]:
        spec, name = self._spec, f"{self._spec.root}.layers.{layer}"
        is_recurrent = layer in spec.recurrent_layers
        yield from (
            self._delta_net(f"{name}.linear_attn")
            if is_recurrent
            else self._gated_attention(f"{name}.self_attn")
        )
        if not spec.experts:
            yield self._mlp(f"{name}.mlp", spec.intermediate_size)
            return
        yield self._mlp(f"{name}.mlp.shared_expert", spec.intermediate_size)
        yield spec.experts.count * self._mlp(f"{name}.mlp.experts.0", spec.experts.width)
        yield (spec.experts.count + 1) * spec.hidden_size * HALF

    def _gated_attention(self, name: str) -> Iterator[int]:
        yield from self.attention(name)
        yield self._matrix(f"{name}.q_proj", self._queries, self._spec.hidden_size)

    def _delta_net(self, name: str) -> Iterator[int]:
        heads, hidden = self._delta, self._spec.hidden_size
        yield self._matrix(f"{name}.in_proj_qkv", heads.channels, hidden)
        yield self._matrix(f"{name}.in_proj_z", heads.value_columns, hidden)
        yield self._matrix(f"{name}.out_proj", self._own(hidden), self._spec.delta.value_columns)
        yield 2 * heads.values * hidden * HALF + heads.taps * heads.channels * FLOAT

    def _buffers(self) -> int:
        spec, heads, limits = self._spec, self._delta, self._settings.scheduler
        rows = limits.max_num_batched_tokens
        row = 2 * (self._queries + self._keys) + heads.value_columns + heads.inputs
        row += spec.delta.value_columns + self._sums(spec.delta.value_columns)
        guesses = len(spec.recurrent_layers) * (limits.slots + 1) * LONGEST_DRAFT * heads.inputs
        steps = (rows + limits.slots * LONGEST_DRAFT) * heads.inputs
        return super()._buffers() + (rows * row + guesses) * HALF + steps * FLOAT

    def page_bytes(self, group: StateGroup) -> int:
        return (
            len(group.layers) * self._delta.state_bytes
            if isinstance(group, Recurrent)
            else super().page_bytes(group)
        )
