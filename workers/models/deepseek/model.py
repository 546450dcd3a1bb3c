"""The whole model: a stack of layers between the embedding and the output head, and Engram."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS, Engram
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.deepseek.connections import Recall
from tf_actor.workers.models.deepseek.engram.reader import Reader
from tf_actor.workers.models.deepseek.naming import NAMING
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.deepseek.stack import Stack


class DeepSeekModel(Model):
    naming = NAMING

    def __init__(self, builder: Builder) -> None:
        spec, kernels = builder.load.spec, builder.kernels
        self._kernels, self._spec = kernels, spec
        self._space = space = Space(builder)
        self._embedded = builder.shared(space.normed)
        embedding, head = builder.end_layers("embed", "head")
        self._embedding = builder.embedding(embedding, self._embedded.columns)
        self._recalls = self._make_recalls(builder, space.spec.engram) if space.spec.engram else {}
        self._stack = Stack(builder, space, prefix="")
        outputs = builder.load.slots + MAX_SCORED_ROWS
        self._logits = builder.shared(torch.empty(outputs, spec.vocab_size, device=kernels.device))
        self._head = builder.head(self._logits.part(head))

    def _make_recalls(self, builder: Builder, engram: Engram) -> dict[int, Recall]:
        """Each rank reads its share of the lookups from its own disk."""
        parts = split(engram.lookups, builder.peers.size)
        shares = [range(part.start * engram.width, part.stop * engram.width) for part in parts]
        found = builder.shared(builder.buffer(engram.lookups * engram.width).zero_(), shares)
        out = builder.shared(builder.buffer((RESIDUALS + 1) * self._spec.hidden_size))
        self.inputs = Reader(builder, engram, found.mine)
        return {
            layer: Recall(builder, self._space, f"layers.{layer}.engram", found, out)
            for layer in engram.layers
        }

    def page_bytes(self, kernels: Kernels, group: StateGroup) -> int:
        return self._stack.page_bytes(group)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_raw_pages(count, self.page_bytes(kernels, group))

    def carried(self) -> Sequence[Tensor]:
        space = self._space
        if not space.spec.is_v41:
            return (space.residuals,)
        mixes = space.attention_mix, space.expert_mix
        return space.residuals, *mixes, space.index.picks.indexes, space.index.candidates.indexes

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        self._tokens = tokens
        self._stack.start(self.embedded(tokens, batch))

    def embedded(self, tokens: Tensor, batch: Batch) -> Tensor:
        self._kernels.embed(self._embedding, tokens, batch, self._embedded.mine[: batch.rows])
        return self._embedded.gather(batch.rows)

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        if index in self._recalls and Halves.ATTENTION in halves:
            self._recalls[index](batch)
        self._stack.layers[index](self._tokens, caches, batch, halves)

    def logits(self, batch: Batch) -> Tensor:
        return self.project(self._stack.finish(batch.rows, batch.sampled_rows))

    def project(self, normed: Tensor) -> Tensor:
        self._head(normed, self._logits.mine[: len(normed)])
        return self._logits.gather(len(normed))
