"""The DSpark layers that come with V4.1, and with V4's later releases."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.deepseek.attention import Turnings
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.deepseek.stack import Stack
from tf_actor.workers.models.heads import BlockHead, Blocks, Markov, Trail


class DSpark(BlockHead):
    def __init__(self, builder: Builder, target: Model, trail: Trail) -> None:
        super().__init__(builder, target, trail)
        self._space = space = Space(builder)
        spec, last = space.spec, space.spec.layer_name(space.spec.layers - 1)
        assert spec.drafting and spec.drafting.block
        self._taps = builder.buffer(len(spec.drafting.taps) * spec.hidden_size)
        self._means = builder.buffer(spec.hidden_size, len(target.carried()[0]))
        self._join = builder.linear([whole("mtp.0.main_proj", spec.hidden_size)], self._taps.shape[1])
        self._context_gain = builder.gain("mtp.0.main_norm")
        self._stack, self._turnings = Stack(builder, space, f"{last}."), Turnings.beside(space.plain_rotary)
        if rank := spec.drafting.block.markov_rank:
            self.markov = Markov(
                builder, f"{last}.markov_head.markov_w1", f"{last}.markov_head.markov_w2", rank
            )

    def tapped(self, rows: int) -> Tensor:
        residuals, means = torch.unflatten(super().tapped(rows), 1, (RESIDUALS, -1)), self._means[:rows]

        def average() -> None:
            means.copy_(residuals.mean(dim=1))

        self._kernels.call(average)
        return means

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_raw_pages(count, self._stack.page_bytes(group))

    def absorb(self, batch: Batch, caches: Sequence[PagedCache], seated: Batch) -> None:
        taps, context = self._taps[: batch.rows], self._space.normed[: batch.rows]
        self._trail.recall(batch, taps)
        self._join(taps, context)
        self._kernels.rms_norm(context, self._context_gain, self._eps, context)
        for layer in self._stack.layers:
            layer.attention.store(context, caches, seated)

    def run_blocks(self, tokens: Tensor, caches: Sequence[PagedCache], blocks: Blocks) -> None:
        self._stack.start(self._target.embedded(tokens, blocks.within))
        for layer in self._stack.layers:
            attend = partial(layer.attention.see_whole_blocks, caches, blocks, self._turnings)
            layer.around_attention(attend, blocks.seated.rows)
            layer(tokens, caches, blocks.within, Halves.MLP)

    def logits(self, rows: Tensor, count: int) -> Tensor:
        return self._target.project(self._stack.finish(count, rows))
