"""Attention of many query heads to one latent for each token, over a window and the picked entries."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Exl3
from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Batch, PagedCache, in_parts
from tf_actor.workers.models.builder import Builder, Part, whole
from tf_actor.workers.models.deepseek.compression import Picker, Shelver, Source
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.heads import Blocks
from tf_actor.workers.models.products import Product


class Turnings(NamedTuple):
    """These are rotary tables that do not turn, and that undo another's turn."""

    none: Tensor
    back: Tensor

    @classmethod
    def beside(cls, rotary: Tensor) -> "Turnings":
        cosines, sines = rotary.chunk(2, dim=1)
        none = torch.cat([torch.ones_like(cosines), torch.zeros_like(sines)], dim=1)
        return cls(none, torch.cat([cosines, -sines], dim=1))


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
        return self._combine(batch.rows)

    def see_whole_blocks(self, caches: Sequence[PagedCache], blocks: Blocks, turnings: Turnings) -> Tensor:
        """Every row sees the window before its block, and the block. It is turned by its own position all the same."""
        space, spec, seated = self._space, self._space.spec, blocks.seated
        self._project(caches, seated)
        queries, recent = space.queries[: seated.rows], space.pages.shelf(caches, self._layer, "window")
        assert spec.drafting and spec.drafting.block
        seen = recent, spec.window + spec.drafting.block.rows, None, None
        space.own_kernels.turn(queries, spec.head_width, space.plain_rotary, seated, Rounding.NONE)
        space.own_kernels.attend(queries, turnings.none, self._sinks, *seen, blocks.at_ends)
        space.own_kernels.turn(queries, spec.head_width, turnings.back, seated, Rounding.NONE)
        return self._combine(seated.rows)

    def store(self, normed: Tensor, caches: Sequence[PagedCache], batch: Batch) -> None:
        latent = self._space.latent[: batch.rows]
        self._latent(normed, latent)
        self._kernels.rms_norm(latent, self._latent_gain, self._space.spec.norm_eps, latent)
        self._store_latent(latent, caches, batch)

    def _combine(self, rows: int) -> Tensor:
        space = self._space
        groups, sums = len(space.groups), space.attention_sums
        attended, low_outputs = space.queries[:rows], space.low_outputs.mine[:rows]
        self._low_outputs(in_parts(attended, groups), in_parts(low_outputs, groups))
        self._out(sums.inputs(rows), sums.mine(rows))
        return sums.gather(rows)

    def _project(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        kernels, space, eps = self._kernels, self._space, self._space.spec.norm_eps
        normed, low, queries = (
            buffer[: batch.rows] for buffer in (space.normed, space.low_queries, space.queries)
        )
        self._low_queries(normed, low)
        kernels.rms_norm(low, self._query_gain, eps, low)
        self._queries(low, queries)
        if self._head_gains is not None:
            kernels.norm_heads(queries, self._head_gains, eps)
        self.store(normed, caches, batch)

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
