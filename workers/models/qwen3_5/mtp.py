"""Multi-token prediction: one more layer, which takes a token with the decoder's output for the position before."""

from collections.abc import Sequence

from torch import Tensor

from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.heads import SteppingHead, Trail
from tf_actor.workers.models.qwen3_5.coordinates import Coordinates
from tf_actor.workers.models.qwen3_5.model import CentredBuilder, Qwen35, QwenSpace, make_layer


class Qwen35Mtp(SteppingHead):
    def __init__(self, builder: Builder, target: Model, trail: Trail) -> None:
        super().__init__(builder := CentredBuilder(**vars(builder)), target, trail)
        width = builder.load.spec.hidden_size
        self.inputs = coordinates = Coordinates(builder)
        self._space = space = QwenSpace(builder, coordinates)
        self._joined = builder.buffer(2 * width)
        self._embedding_gain = builder.gain("mtp.pre_fc_norm_embedding")
        self._hidden_gain = builder.gain("mtp.pre_fc_norm_hidden")
        self._join = builder.linear([space.hidden.part("mtp.fc")], 2 * width)
        self._attention, self._mlp = make_layer(builder, space, 0, "mtp.layers.0")
        self._final_gain = builder.gain("mtp.norm")

    def tapped(self, rows: int) -> Tensor:
        assert isinstance(self._target, Qwen35)
        return self._target.final_norm(rows)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_pages(count, 1, self._space.heads)

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        kernels, space, joined = self._kernels, self._space, self._joined[: batch.rows]
        of_token, of_hidden = joined.chunk(2, dim=1)
        kernels.rms_norm(self._target.embedded(tokens, batch), self._embedding_gain, self._eps, of_token)
        self._trail.recall(batch, of_hidden)
        kernels.rms_norm(of_hidden, self._hidden_gain, self._eps, of_hidden)
        self._join(joined, space.hidden.mine[: batch.rows])
        space.hidden.gather(batch.rows)

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        self._attention(caches[0], 0, batch)
        self._mlp(batch)

    def logits(self, batch: Batch) -> Tensor:
        space, picked = self._space, batch.sampled_rows
        normed = space.normed[: len(picked)]
        self._kernels.rms_norm(space.hidden.whole, self._final_gain, self._eps, normed, picked)
        self._trail.keep(0, normed, batch, picked)
        return self._target.project(normed)
