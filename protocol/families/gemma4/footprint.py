"""One rank's part of Gemma 4."""

from collections.abc import Iterator

from tf_actor.protocol.families.footprint import Share
from tf_actor.protocol.families.formats import FLOAT, HALF
from tf_actor.protocol.families.gemma4.shape import Gemma4Spec
from tf_actor.protocol.settings import Settings


class Gemma4Share(Share):
    _spec: Gemma4Spec

    def __init__(self, spec: Gemma4Spec, settings: Settings, rank: int) -> None:
        super().__init__(spec, settings, rank)
        self._global = Share(spec.with_global_heads, settings, rank)
        self._layer_inputs = spec.layers * spec.layer_input_width

    def _weights(self) -> int:
        spec = self._spec
        if not self._layer_inputs:
            return super()._weights()
        own, format = (
            self._own(self._layer_inputs),
            spec.formats.of(f"{spec.root}.per_layer_model_projection"),
        )
        return (
            super()._weights() + spec.layer_input_tokens * own * HALF + format.nbytes(own, spec.hidden_size)
        )

    def _layer(self, layer: int) -> Iterator[int]:
        spec, hidden, name = self._spec, self._spec.hidden_size, f"{self._spec.root}.layers.{layer}"
        heads = self._global if spec.is_global(layer) else self
        yield from heads.attention(f"{name}.self_attn", spec.projections(layer))
        yield self._mlp(f"{name}.mlp", spec.mlp_width(layer))
        if experts := spec.experts:
            yield experts.count * (hidden * HALF + self._mlp(f"{name}.experts.0", experts.width))
        if width := spec.layer_input_width:
            yield spec.formats.of(f"{name}.per_layer_input_gate").nbytes(width, hidden)
            yield spec.formats.of(f"{name}.per_layer_projection").nbytes(hidden, width)

    def _buffers(self) -> int:
        spec, limits = self._spec, self._settings.scheduler
        row = self._global.attention_row() + 2 * (self._layer_inputs + spec.layer_input_width)
        if (wide := spec.mlp_width(spec.layers - 1)) != spec.intermediate_size:
            row += wide + self._sums(wide) + self._gated_apart(wide)
        row += spec.hidden_size * bool(spec.experts)
        activations = limits.max_num_batched_tokens * row + limits.parked_rows * self._layer_inputs
        return super()._buffers() + activations * HALF + spec.global_heads.head_width * self._context * FLOAT

    def _page_bytes(self) -> list[int]:
        groups = zip((self._global, self), self._spec.state_groups, strict=False)
        return [heads.page_bytes(group) for heads, group in groups]
