"""Layers of attention and experts, between which four residuals are mixed. The model and its heads each have some."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, PagedCache
from tf_actor.workers.models.base import Halves
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.deepseek.attention import LatentAttention
from tf_actor.workers.models.deepseek.connections import HEAD_PARTS, Mixer
from tf_actor.workers.models.deepseek.experts import Experts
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


class Layer:
    def __init__(self, builder: Builder, space: Space, expert_space: ExpertWorkspace, index: int) -> None:
        name = space.spec.layer_name(index)
        self.attention = LatentAttention(builder, space, f"{name}.attn", index)
        self._experts = Experts(builder, space, expert_space, f"{name}.ffn", index)
        self.around_attention, self._around_experts = (
            _Connection(builder, space, name, block) for block in ("attn", "ffn")
        )

    def __call__(self, tokens: Tensor, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        if Halves.ATTENTION in halves:
            self.around_attention(partial(self.attention, caches, batch), batch.rows)
        if Halves.MLP in halves:
            self._around_experts(partial(self._experts, tokens, batch), batch.rows)


class Stack:
    def __init__(self, builder: Builder, space: Space, prefix: str) -> None:
        """The names of what follows the last layer start with `prefix`."""
        self._kernels, self._space, spec = builder.kernels, space, space.spec
        expert_space = ExpertWorkspace(builder, shared_experts=1)
        self.layers = [Layer(builder, space, expert_space, index) for index in range(spec.layers)]
        self._final_mixer = (
            None if spec.is_v41 else Mixer(builder, space, f"{prefix}hc_head", space.expert_mix, HEAD_PARTS)
        )
        self._final_gain = builder.gain(f"{prefix}norm")

    def page_bytes(self, group: StateGroup) -> int:
        return self._space.pages.page_bytes[self._space.spec.state_groups.index(group)]

    def start(self, embedded: Tensor) -> None:
        space, rows = self._space, len(embedded)
        self._kernels.call(partial(_start, embedded, space.residuals[:rows], space.expert_mix[:rows]))

    def finish(self, rows: int, picked: Tensor) -> Tensor:
        """Collapse and normalise the residuals of some of the first `rows`."""
        space = self._space
        weighing, normed = self._final_mixer(rows) if self._final_mixer else None, space.normed[: len(picked)]
        norm = self._final_gain, space.spec.norm_eps
        space.own_kernels.enter(space.residuals[:rows], weighing, space.expert_mix, *norm, normed, picked)
        return normed


def _start(embedded: Tensor, residuals: Tensor, mix: Tensor) -> None:
    """Every residual starts as the embedding, and V4.1's first block takes the first residual."""
    torch.unflatten(residuals, 1, (RESIDUALS, -1)).copy_(embedded[:, None])
    mix.zero_()[:, 0].fill_(1)
