"""V4's multi-token prediction: one more layer, which takes a token with the residuals of the position before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.deepseek.space import Space
from tf_actor.workers.models.deepseek.stack import Stack
from tf_actor.workers.models.heads import SteppingHead, Trail


class DeepSeekMtp(SteppingHead):
    def __init__(self, builder: Builder, target: Model, trail: Trail) -> None:
        super().__init__(builder, target, trail)
        width, rows = builder.load.spec.hidden_size, builder.load.max_rows
        self._space = Space(builder)
        self._stack = Stack(builder, self._space, prefix="mtp.0.")
        self._embedding_gain, self._hidden_gain = builder.gain("mtp.0.enorm"), builder.gain("mtp.0.hnorm")
        self._of_token, self._of_hidden = (
            builder.linear([whole(f"mtp.0.{name}", width)], width) for name in ("e_proj", "h_proj")
        )
        self._recalled, self._token = builder.buffer(RESIDUALS * width, rows), builder.buffer(width)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_raw_pages(count, self._stack.page_bytes(group))

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        kernels, space, rows, self._tokens = self._kernels, self._space, batch.rows, tokens
        normed, token, recalled = space.normed[:rows], self._token[:rows], self._recalled[:rows]
        residuals = torch.unflatten(space.residuals[:rows], 1, (RESIDUALS, -1))
        kernels.rms_norm(self._target.embedded(tokens, batch), self._embedding_gain, self._eps, normed)
        self._of_token(normed, token)
        self._trail.recall(batch, recalled)
        for earlier, residual in zip(recalled.chunk(RESIDUALS, dim=1), residuals.unbind(1), strict=True):
            kernels.rms_norm(earlier, self._hidden_gain, self._eps, normed)
            self._of_hidden(normed, residual)

        def add_token() -> None:
            residuals.add_(token[:, None])

        kernels.call(add_token)

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        self._stack.layers[index](self._tokens, caches, batch, halves)

    def logits(self, batch: Batch) -> Tensor:
        picked, kept = batch.sampled_rows, self._recalled[: len(batch.sampled_rows)]

        def pick() -> None:
            kept.copy_(self._space.residuals.index_select(0, picked))

        self._kernels.call(pick)
        self._trail.keep(0, kept, batch, picked)
        return self._target.project(self._stack.finish(batch.rows, picked))
