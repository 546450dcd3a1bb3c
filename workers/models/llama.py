"""The Llama family."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.to_worker import MAX_SCORED_ROWS
from tf_actor.workers.kernels.interface import Batch, PagedCache
from tf_actor.workers.models.base import Model
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.layers import Attention, GatedMlp, Workspace

_EMBEDDING = "model.embed_tokens"


class Llama(Model):
    def __init__(self, builder: Builder) -> None:
        spec = builder.load.spec
        self._kernels, self._eps = builder.kernels, spec.norm_eps
        self._space = space = Workspace(builder)
        self.heads = space.heads
        self._embedding = builder.embedding(_EMBEDDING, space.hidden.columns)
        self._layers = [
            (
                Attention(builder, space, f"{layer}.input_layernorm", f"{layer}.self_attn"),
                GatedMlp(builder, space, f"{layer}.post_attention_layernorm", f"{layer}.mlp"),
            )
            for layer in (f"model.layers.{index}" for index in range(spec.layers))
        ]
        self._final_gain = builder.gain("model.norm")
        self._logits = builder.shared(
            torch.empty(builder.load.slots + MAX_SCORED_ROWS, spec.vocab_size, device=self._kernels.device)
        )
        if spec.tied_embeddings and builder.peers.size == 1 and not builder.load.quantization:
            self._head = self._embedding
        else:
            head = self._logits.part(_EMBEDDING if spec.tied_embeddings else "lm_head")
            self._head = builder.linear([head], spec.hidden_size)

    def carried(self) -> Sequence[Tensor]:
        return (self._space.hidden.whole,)

    def embed(self, tokens: Tensor, batch: Batch) -> None:
        self._kernels.embed(self._embedding, tokens, batch, self._space.hidden.mine[: batch.rows])
        self._space.hidden.gather(batch.rows)

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch) -> None:
        attention, mlp = self._layers[index]
        attention(caches[0], index, batch)
        mlp(batch)

    def logits(self, batch: Batch) -> Tensor:
        count = len(batch.sampled_rows)
        normed = self._space.normed[:count]
        self._kernels.rms_norm(
            self._space.hidden.whole, self._final_gain, self._eps, normed, batch.sampled_rows
        )
        self._kernels.linear(normed, self._head, self._logits.mine[:count])
        return self._logits.gather(count)
