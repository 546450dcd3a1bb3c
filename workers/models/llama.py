"""The Llama family, whose variants Mistral, Qwen2 and Qwen3 are, and on which the others build."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.workers.kernels.interface import Batch, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import Attention, GatedMlp, Workspace
from tf_actor.workers.models.products import OneKernel, Product

FirstHalf = Callable[[PagedCache, int, Batch], None]
"""The first half of a layer takes its group's cache, and its own place in that."""


class Llama(Model):
    def __init__(self, builder: Builder) -> None:
        spec, root = builder.load.spec, builder.load.spec.root
        embedding, head = builder.end_layers(f"{root}.embed_tokens", "lm_head")
        self._kernels, self._eps = builder.kernels, spec.norm_eps
        self._space = space = self._make_space(builder)
        self.heads = space.heads
        self._embedding = builder.embedding(embedding, space.hidden.columns)
        self._layers = [
            self._make_layer(builder, index, f"{root}.layers.{index}") for index in range(spec.layers)
        ]
        self._cache_places = {
            layer: (group, place)
            for group, cache_group in enumerate(spec.state_groups)
            for place, layer in enumerate(cache_group.layers)
        }
        self._final_gain = builder.gain(f"{root}.norm")
        self._logits = builder.shared(
            torch.empty(builder.load.slots + MAX_SCORED_ROWS, spec.vocab_size, device=self._kernels.device)
        )
        if head == embedding and builder.peers.size == 1 and not builder.load.quantization:
            self._head: Product = OneKernel(self._kernels, self._embedding)
        else:
            self._head = builder.head(self._logits.part(head))

    def _make_space(self, builder: Builder) -> Workspace:
        return Workspace(builder)

    def _make_layer(
        self, builder: Builder, index: int, name: str
    ) -> tuple[FirstHalf, Callable[[Batch], None]]:
        spec = builder.load.spec
        window = spec.window if index in spec.windowed_layers else 0
        names = f"{name}.input_layernorm", f"{name}.self_attn"
        attention = Attention(builder, self._space, *names, window, self._rotary_of(builder, index))
        return attention, self._make_mlp(builder, index, f"{name}.post_attention_layernorm", f"{name}.mlp")

    def _rotary_of(self, builder: Builder, index: int) -> Tensor | None:
        """Return the table of cosines and sines that this layer rotates by, if it does."""
        return self._space.rotary

    def _make_mlp(self, builder: Builder, index: int, norm: str, prefix: str) -> Callable[[Batch], None]:
        return GatedMlp(builder, self._space, norm, prefix)

    def carried(self) -> Sequence[Tensor]:
        return (self._space.hidden.whole,)

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        self.embedded(tokens, batch)

    def embedded(self, tokens: Tensor, batch: Batch) -> Tensor:
        self._kernels.embed(self._embedding, tokens, batch, self._space.hidden.mine[: batch.rows])
        return self._space.hidden.gather(batch.rows)

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        attention, mlp = self._layers[index]
        group, place = self._cache_places[index]
        if Halves.ATTENTION in halves:
            attention(caches[group], place, batch)
        if Halves.MLP in halves:
            mlp(batch)

    def logits(self, batch: Batch) -> Tensor:
        return self.project(self.final_norm(len(batch.sampled_rows), batch.sampled_rows))

    def final_norm(self, count: int, rows: Tensor | None = None) -> Tensor:
        """Normalise the first `count` rows, or those that `rows` picks."""
        hidden, normed = self._space.hidden.whole, self._space.normed[:count]
        self._kernels.rms_norm(
            hidden[:count] if rows is None else hidden, self._final_gain, self._eps, normed, rows
        )
        return normed

    def project(self, normed: Tensor) -> Tensor:
        self._head(normed, self._logits.mine[: len(normed)])
        return self._logits.gather(len(normed))
