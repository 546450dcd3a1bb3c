"""Attention of many query heads to one latent for each token, over a window and the picked entries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Batch, PagedCache, in_parts
from tf_actor.workers.models.builder import Builder, Part
from tf_actor.workers.models.deepseek.compression import Picker, Shelver, Source
from tf_actor.workers.models.deepseek.projections import (
    Projection,
    projection,
    stacked_projection,
    summed_projection,
    whole,
)
from tf_actor.workers.models.deepseek.space import Space


class LatentAttention:
    """From `Space.normed` to the parts of the block's output."""

    def __init__(self, builder: Builder, space: Space, prefix: str, layer: int) -> None:
        spec, shape, heads, width = builder.load.spec, space.shape, space.heads, builder.load.spec.head_width
        self._kernels, self._space, self._spec, self._layer = builder.kernels, space, spec, layer
        self._low_queries = projection(builder, whole(f"{prefix}.wq_a", shape.query_rank), spec.hidden_size)
        self._query_gain = builder.vector(f"{prefix}.q_norm.weight", shape.query_rank)
        queries = Part(
            f"{prefix}.wq_b", spec.query_heads * width, range(heads.start * width, heads.stop * width)
        )
        self._queries = projection(builder, queries, shape.query_rank)
        self._head_gains = (
            None if shape.is_v41 else torch.ones(len(heads), width, device=builder.kernels.device)
        )
        self._latent = projection(builder, whole(f"{prefix}.wkv", width), spec.hidden_size)
        self._latent_gain = builder.vector(f"{prefix}.kv_norm.weight", width)
        self._store_latent = Shelver(builder, space, layer, "window", Rounding.FP8)
        self._source = Source(builder, space, prefix, layer) if layer in shape.sources else None
        self._picker = (
            Picker(builder, space, f"{prefix}.indexer", layer) if layer in shape.indexer.layers else None
        )
        self._sinks = builder.vector(f"{prefix}.attn_sink", spec.query_heads)[
            heads.start : heads.stop
        ].clone()
        self._low_outputs = _group_projection(builder, space, f"{prefix}.wo_a")
        out = space.attention_sums.part(f"{prefix}.wo_b")
        self._out = summed_projection(builder, [out], space.low_outputs.whole.shape[1])

    def __call__(self, caches: Sequence[PagedCache], batch: Batch) -> Tensor:
        self._project(caches, batch)
        if self._source:
            self._source(caches, batch)
        if self._picker:
            self._picker(caches, batch)
        self._attend(caches, batch)
        space, rows, groups, sums = (
            self._space,
            batch.rows,
            len(self._space.groups),
            self._space.attention_sums,
        )
        self._low_outputs(
            in_parts(space.queries[:rows], groups), in_parts(space.low_outputs.mine[:rows], groups)
        )
        self._out(sums.inputs(rows), sums.mine(rows))
        return sums.gather(rows)

    def _project(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        kernels, space, eps = self._kernels, self._space, self._spec.norm_eps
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
        kernels, space, layer = self._kernels.deepseek, self._space, self._layer
        shape, queries, recent = (
            space.shape,
            space.queries[: batch.rows],
            space.pages.shelf(caches, layer, "window"),
        )
        entries = (
            space.pages.shelf(caches, shape.source_of(layer), "entries") if shape.ratios[layer] else None
        )
        picks = space.index.picks if entries and (shape.is_v41 or self._picker) else None
        rotary = space.rotary if entries else space.plain_rotary
        kernels.attend(queries, rotary, self._sinks, recent, self._spec.window, entries, picks, batch)


def _group_projection(builder: Builder, space: Space, name: str) -> Projection:
    """A part for each of this rank's groups. DeepSeek stores their matrices as one, and EXL3 stores each apart."""
    spec, groups, rank = builder.load.spec, space.shape.output_groups, space.shape.output_rank
    layers = [
        whole(apart, rank)
        if builder.checkpoint.has_trellis(apart := f"{name}.slice.{group}")
        else Part(name, groups * rank, range(group * rank, (group + 1) * rank))
        for group in space.groups
    ]
    return stacked_projection(builder, layers, spec.query_heads * spec.head_width // groups, len(layers))
