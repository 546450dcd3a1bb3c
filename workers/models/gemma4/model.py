"""Gemma 4's decoder. Its embedding is scaled, and its logits are capped."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.checkpoint import nested_naming
from tf_actor.workers.kernels.interface import Batch, Kernels
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.gemma4.attention import GemmaAttention
from tf_actor.workers.models.gemma4.inputs import InputMixer, LayerInputs
from tf_actor.workers.models.gemma4.mlp import GemmaMlp
from tf_actor.workers.models.gemma4.space import GemmaSpace
from tf_actor.workers.models.llama import FirstHalf, Llama

_TOWERS = r"^(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\."
_OF_BORROWERS = r"\.self_attn\.[kv]_(proj|norm)\."
"""The published checkpoints have these even in layers that borrow their keys and values."""


class Gemma4(Llama):
    naming = nested_naming(_TOWERS, _OF_BORROWERS, renames=[(r"\.moe\.experts\.", ".experts.")])
    _space: GemmaSpace

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        spec = self._space.spec
        self.embedding_scale = spec.hidden_size**0.5
        self._cache_places = {
            layer: self._cache_places[spec.source_of(layer)] for layer in range(spec.layers)
        }

    def _make_space(self, builder: Builder) -> GemmaSpace:
        space = GemmaSpace(builder)
        self._layer_inputs = LayerInputs(builder, space) if space.spec.layer_input_width else None
        return space

    def _make_layer(
        self, builder: Builder, index: int, name: str
    ) -> tuple[FirstHalf, Callable[[Batch], None]]:
        space, inputs = self._space, self._layer_inputs
        mixer = InputMixer(builder, space, inputs, index, name) if inputs else None
        return GemmaAttention(builder, space, index, name), GemmaMlp(builder, space, index, name, mixer)

    def page_bytes(self, kernels: Kernels, group: StateGroup) -> int:
        return kernels.page_bytes(len(group.layers), self._space.heads_of(group.layers[0]).heads)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_pages(count, len(group.layers), self._space.heads_of(group.layers[0]).heads)

    def carried(self) -> Sequence[Tensor]:
        return *super().carried(), *([self._layer_inputs.values.whole] if self._layer_inputs else ())

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        super().embed(tokens, batch)
        self._kernels.rescale(self._space.hidden.whole[: batch.rows], self.embedding_scale)
        if self._layer_inputs:
            self._layer_inputs.embed(tokens, batch)

    def logits(self, batch: Batch) -> Tensor:
        logits = super().logits(batch)
        if cap := self._space.spec.logit_cap:
            self._kernels.rescale(logits, cap, capped=True)
        return logits
