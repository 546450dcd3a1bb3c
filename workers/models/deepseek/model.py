"""The whole model: layers of attention and experts, between which four residuals are mixed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS, Engram
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.deepseek.attention import LatentAttention
from tf_actor.workers.models.deepseek.connections import HEAD_PARTS, Mixer, Recall
from tf_actor.workers.models.deepseek.engram.reader import Reader
from tf_actor.workers.models.deepseek.experts import Experts
from tf_actor.workers.models.deepseek.naming import NAMING
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.layers import ExpertWorkspace


class _Connection:
    """The way from the residuals into a block, and from the block back."""

    def __init__(self, builder: Builder, space: Space, layer: str, block: str) -> None:
        self._kernels, self._space, self._eps = space.own_kernels, space, builder.load.spec.norm_eps
        mixes = space.attention_mix, space.expert_mix
        self._mix, previous = mixes if block == "attn" else reversed(mixes)
        self._mixer = Mixer(builder, space, f"{layer}.hc_{block}", self._mix)
        self._gain = builder.gain(f"{layer}.{block}_norm")
        # V4.1 enters a block by the mix of the block before.
        self._entering_mix = previous if space.spec.is_v41 else self._mix

    def __call__(self, block: Callable[[], Tensor], rows: int) -> None:
        kernels, residuals, normed = self._kernels, self._space.residuals[:rows], self._space.normed[:rows]
        kernels.enter(residuals, self._mixer(rows), self._entering_mix, self._gain, self._eps, normed)
        kernels.expand(block(), self._mix, residuals)


class _Layer:
    def __init__(self, builder: Builder, space: Space, expert_space: ExpertWorkspace, index: int) -> None:
        name = f"layers.{index}"
        self._attention = LatentAttention(builder, space, f"{name}.attn", index)
        self._experts = Experts(builder, space, expert_space, f"{name}.ffn", index)
        self._around_attention, self._around_experts = (
            _Connection(builder, space, name, block) for block in ("attn", "ffn")
        )

    def __call__(self, tokens: Tensor, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        if Halves.ATTENTION in halves:
            self._around_attention(partial(self._attention, caches, batch), batch.rows)
        if Halves.MLP in halves:
            self._around_experts(partial(self._experts, tokens, batch), batch.rows)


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
        expert_space = ExpertWorkspace(builder, shared_experts=1)
        self._layers = [_Layer(builder, space, expert_space, index) for index in range(spec.layers)]
        self._final_mixer = (
            None if space.spec.is_v41 else Mixer(builder, space, "hc_head", space.expert_mix, HEAD_PARTS)
        )
        self._final_gain = builder.gain("norm")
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
        return self._space.pages.page_bytes[self._spec.state_groups.index(group)]

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_raw_pages(count, self.page_bytes(kernels, group))

    def carried(self) -> Sequence[Tensor]:
        space = self._space
        if not space.spec.is_v41:
            return (space.residuals,)
        mixes = space.attention_mix, space.expert_mix
        return space.residuals, *mixes, space.index.picks.indexes, space.index.candidates.indexes

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        space, rows, self._tokens = self._space, batch.rows, tokens
        self._kernels.embed(self._embedding, tokens, batch, self._embedded.mine[:rows])
        self._kernels.call(
            partial(_start, self._embedded.gather(rows), space.residuals[:rows], space.expert_mix[:rows])
        )

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        if index in self._recalls and Halves.ATTENTION in halves:
            self._recalls[index](batch)
        self._layers[index](self._tokens, caches, batch, halves)

    def logits(self, batch: Batch) -> Tensor:
        space, rows, count = self._space, batch.rows, len(batch.sampled_rows)
        weighing, normed = self._final_mixer(rows) if self._final_mixer else None, space.normed[:count]
        norm = self._final_gain, self._spec.norm_eps
        space.own_kernels.enter(
            space.residuals[:rows], weighing, space.expert_mix, *norm, normed, batch.sampled_rows
        )
        self._head(normed, self._logits.mine[:count])
        return self._logits.gather(count)


def _start(embedded: Tensor, residuals: Tensor, mix: Tensor) -> None:
    """Every residual starts as the embedding, and V4.1's first block takes the first residual."""
    torch.unflatten(residuals, 1, (RESIDUALS, -1)).copy_(embedded[:, None])
    mix.zero_()[:, 0].fill_(1)
