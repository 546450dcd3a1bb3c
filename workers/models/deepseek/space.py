"""The buffers that all layers use in turn, and where each layer's records lie in the pages."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from msgspec.structs import replace

from tf_actor.protocol.families.deepseek.shape import (
    MIX_COLUMNS,
    RESIDUALS,
    SCORED_ROWS,
    DeepSeekSpec,
    Record,
    Records,
)
from tf_actor.protocol.families.sharding import split
from tf_actor.workers.kernels.deepseek import MIX_TERMS, DeepSeekKernels, Picks, Shelf
from tf_actor.workers.kernels.interface import PagedCache
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.rotary import rotary_table
from tf_actor.workers.models.sums import Sums


class Space:
    def __init__(self, builder: Builder) -> None:
        spec, buffer, peers = builder.load.spec, builder.buffer, builder.peers
        assert isinstance(spec, DeepSeekSpec)
        self.spec = spec
        self.own_kernels = DeepSeekKernels.of(builder.kernels)
        self.pages = PageLayout(spec.records(), builder.kernels.activation_dtype)
        self.heads, _ = spec.split_heads(peers.size)[peers.rank]
        groups = split(spec.output_groups, peers.size)
        self.groups = groups[peers.rank]

        self.residuals = buffer(RESIDUALS * spec.hidden_size)
        self.mix_products = buffer(MIX_TERMS * MIX_COLUMNS, dtype=torch.float32)
        self.attention_mix, self.expert_mix = (buffer(MIX_COLUMNS, dtype=torch.float32) for _ in range(2))
        self.normed = buffer(spec.hidden_size)
        """A block's input."""

        self.low_queries, self.latent = buffer(spec.query_rank), buffer(spec.head_width)
        self.queries = buffer(len(self.heads) * spec.head_width)
        shares = [range(part.start * spec.output_rank, part.stop * spec.output_rank) for part in groups]
        self.low_outputs = builder.shared(buffer(spec.output_groups * spec.output_rank), shares)
        self.attention_sums = Sums(builder, self.low_outputs)
        self.pending = buffer(4 * max(spec.head_width, spec.indexer.width), dtype=torch.float32)

        turned = replace(spec, head_width=spec.rotary_width)
        plain = replace(turned, rope_theta=spec.plain_theta, rope_scaling=None)
        self.rotary, self.plain_rotary = (
            rotary_table(each, builder.load.context, builder.kernels.device) for each in (turned, plain)
        )
        self.index = IndexSpace(builder, spec)


class IndexSpace:
    def __init__(self, builder: Builder, spec: DeepSeekSpec) -> None:
        indexer, buffer = spec.indexer, builder.buffer
        self.key, self.queries = buffer(indexer.width), buffer(indexer.heads * indexer.width)
        self.weights = buffer(indexer.heads, dtype=torch.float32)
        self.scores = buffer(spec.most_scored(builder.load.context), SCORED_ROWS, torch.float32)
        self.picks = Picks(buffer(indexer.chosen, dtype=torch.int32))
        self.candidates = Picks(buffer(indexer.candidate_blocks, dtype=torch.int32), indexer.block_entries)


class PageLayout:
    def __init__(self, groups: Sequence[Records], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.page_bytes: list[int] = []
        self._places: dict[tuple[int, str], tuple[int, int, Record]] = {}
        for group, records in enumerate(groups):
            *starts, end = accumulate(
                (each.page_bytes(dtype.itemsize) for each in records.values()), initial=0
            )
            self._places |= {
                key: (group, start, records[key]) for key, start in zip(records, starts, strict=True)
            }
            self.page_bytes.append(max(end, 1))

    def shelf(self, caches: Sequence[PagedCache], layer: int, purpose: str) -> Shelf:
        group, start, record = self._places[layer, purpose]
        stored = caches[group].pages.narrow(1, start, record.page_bytes(self._dtype.itemsize))
        rows = stored.view(torch.float32 if record.is_float32 else self._dtype)
        return Shelf(torch.unflatten(rows, 1, (-1, record.width)), caches[group].table, record.ratio)
