"""Attention of many query heads to one latent for each token, over a window and the picked entries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Exl3
from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Batch, PagedCache, in_parts
from tf_actor.workers.models.builder import Builder, Part, whole
from tf_actor.workers.models.deepseek.compression import Picker, Shelver, Source
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.products import Product


class LatentAttention:
    """This goes from `Space.normed` to the parts of the block's output."""

    def __init__(self, builder: Builder, space: Space, prefix: str, layer: int) -> None:
        spec, heads, width = space.spec, space.heads, space.spec.head_width
        self._kernels, self._space, self._layer = builder.kernels, space, layer
        self._low_queries = builder.linear([whole(f"{prefix}.wq_a", spec.query_rank)], spec.hidden_size)
        self._query_gain = builder.floats(f"{prefix}.q_norm.weight", spec.query_rank)
        queries = Part(
            f"{prefix}.wq_b", spec.query_heads * width, range(heads.start * width, heads.stop * width)
        )
        self._queries = builder.linear([queries], spec.query_rank)
        self._head_gains = (
            None if spec.is_v41 else torch.ones(len(heads), width, device=builder.kernels.device)
        )
        self._latent = builder.linear([whole(f"{prefix}.wkv", width)], spec.hidden_size)
        self._latent_gain = builder.floats(f"{prefix}.kv_norm.weight", width)
        self._store_latent = Shelver(builder, space, layer, "window", Rounding.FP8)
        self._source = Source(builder, space, prefix, layer) if layer in spec.sources else None
        self._picker = (
            Picker(builder, space, f"{prefix}.indexer", layer) if layer in spec.indexer.layers else None
        )
        sinks = builder.floats(f"{prefix}.attn_sink", spec.query_heads)
        self._sinks = sinks[heads.start : heads.stop].clone()
        self._low_outputs = _group_projection(builder, space, f"{prefix}.wo_a")
        out = space.attention_sums.part(f"{prefix}.wo_b")
        self._out = builder.summed([out], space.low_outputs.whole.shape[1])

    def __call__(self, caches: Sequence[PagedCache], batch: Batch) -> Tensor:
        self._project(caches, batch)
        if self._source:
            self._source(caches, batch)
        if self._picker:
            self._picker(caches, batch)
        self._attend(caches, batch)
        space, rows = self._space, batch.rows
        groups, sums = len(space.groups), space.attention_sums
        attended, low_outputs = space.queries[:rows], space.low_outputs.mine[:rows]
        self._low_outputs(in_parts(attended, groups), in_parts(low_outputs, groups))
        self._out(sums.inputs(rows), sums.mine(rows))
        return sums.gather(rows)

    def _project(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        kernels, space, eps = self._kernels, self._space, self._space.spec.norm_eps
        normed, low, queries, latent = (
            buffer[: batch.rows] for buffer in (space.normed, space.low_queries, space.queries, space.latent)
        )
        self._low_queries(normed, low)
        kernels.rms_norm(low, self._query_gain, eps, low)
        self._queries(low, queries)
        if self._head_gains is not None:
            kernels.norm_heads(queries, self._head_gains, eps)
        self._latent(normed, latent)
        kernels.rms_norm(latent, self._latent_gain, eps, latent)
        self._store_latent(latent, caches, batch)

    def _attend(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        space, spec, layer = self._space, self._space.spec, self._layer
        queries, recent = space.queries[: batch.rows], space.pages.shelf(caches, layer, "window")
        entries = space.pages.shelf(caches, spec.source_of(layer), "entries") if spec.ratios[layer] else None
        picks = space.index.picks if entries and (spec.is_v41 or self._picker) else None
        rotary = space.rotary if entries else space.plain_rotary
        space.own_kernels.attend(queries, rotary, self._sinks, recent, spec.window, entries, picks, batch)


def _group_projection(builder: Builder, space: Space, name: str) -> Product:
    """Each of this rank's groups is a part. DeepSeek stores their matrices as one, and EXL3 stores each apart."""
    spec, groups, rank = builder.load.spec, space.spec.output_groups, space.spec.output_rank
    layers = [
        whole(apart, rank)
        if isinstance(builder.checkpoint.format_of(apart := f"{name}.slice.{group}"), Exl3)
        else Part(name, groups * rank, range(group * rank, (group + 1) * rank))
        for group in space.groups
    ]
    inputs = spec.query_heads * spec.head_width // groups
    return builder.stacked([builder.matrix(layer, inputs) for layer in layers], len(layers))
