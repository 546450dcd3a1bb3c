"""Gemma 4's attention. Values are normalised too, and may come from the keys' product or from an earlier layer."""

import torch
from torch import Tensor

from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache, Sight
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.gemma4.space import GemmaSpace


class GemmaAttention:
    def __init__(self, builder: Builder, space: GemmaSpace, index: int, name: str) -> None:
        spec, prefix, own = space.spec, f"{name}.self_attn", space.heads_of(index)
        self._kernels, self._space, self._own, self._eps = builder.kernels, space, own, spec.norm_eps
        self._before, self._after = (
            builder.gain(f"{name}.input_layernorm"),
            builder.gain(f"{name}.post_attention_layernorm"),
        )
        parts, biased = own.projections(prefix)[: spec.projections(index)], spec.attention_bias
        self._project, self._width = (
            builder.linear(parts, spec.hidden_size, biased=biased),
            sum(len(part.kept) for part in parts),
        )
        output = own.attention_sums.part(f"{prefix}.o_proj")
        self._out = builder.summed([output], own.attended.whole.shape[1], biased=biased)
        source = spec.source_of(index)
        self._sight = Sight(0 if spec.is_global(index) else spec.window, borrows=source != index)
        self._cache_scales = own.cache_scales(builder, f"{spec.root}.layers.{source}.self_attn")
        gains = _head_gains(builder, own.heads, prefix, self._sight.borrows)
        self._gains, self._gains_of_copies = gains.tensor_split([self._width // own.heads.width])

    def __call__(self, cache: PagedCache, layer: int, batch: Batch) -> None:
        kernels, own, rows = self._kernels, self._own, batch.rows
        hidden, normed, qkv = self._space.hidden.whole[:rows], self._space.normed[:rows], own.qkv[:rows]
        kernels.rms_norm(hidden, self._before, self._eps, normed)
        self._project(normed, projected := qkv[:, : self._width])
        if len(self._gains_of_copies):
            keys = projected[:, len(own.query_columns) :]
            kernels.norm_heads(keys, self._gains_of_copies, self._eps, qkv[:, self._width :])
        kernels.norm_heads(projected, self._gains, self._eps)
        cache, sums = PagedCache(cache.pages, cache.table, self._cache_scales), own.attention_sums
        kernels.attention(
            qkv, own.heads, own.rotary, cache, layer, batch, own.attended.mine[:rows], self._sight
        )
        self._out(sums.inputs(rows), sums.mine(rows))
        kernels.norm_parts(sums.gather(rows), self._after, self._eps, hidden)


def _head_gains(builder: Builder, heads: Heads, prefix: str, borrows: bool) -> Tensor:
    """Gemma does not divide scores by the root of the width, so the queries' gains undo that. Values have none."""
    gains = [builder.floats(f"{prefix}.q_norm.weight", heads.width) * heads.width**0.5] * heads.queries
    if not borrows:
        key = builder.floats(f"{prefix}.k_norm.weight", heads.width)
        gains += [key] * heads.keys + [torch.ones_like(key)] * heads.keys
    return torch.stack(gains)
