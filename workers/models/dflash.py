"""DFlash, and DSpark, which adds a Markov head: a few layers like Qwen3's that fill in a block of masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.dflash import DFlashSpec
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache, Sight
from tf_actor.workers.models.base import Model
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.heads import BlockHead, Blocks, Markov, Trail
from tf_actor.workers.models.layers import Attention, GatedMlp, Workspace


class _BlockAttention(Attention):
    def absorb(self, context: Tensor, cache: PagedCache, layer: int, batch: Batch) -> None:
        """The context takes no norm of the layer's own. Its queries are not used."""
        qkv = self._project(context)
        self._kernels.store_keys(qkv, self._space.heads, self._rotary, cache, layer, batch)

    def see_whole_blocks(self, cache: PagedCache, layer: int, blocks: Blocks, block_rows: int) -> None:
        """Attention rotates a query by the position up to which it sees, so each is turned back by the difference."""
        kernels, space, seated, ends = self._kernels, self._space, blocks.seated, blocks.at_ends
        qkv = self._project(self._normed(seated.rows))
        kernels.store_keys(qkv, space.heads, self._rotary, cache, layer, seated)
        queries = torch.unflatten(qkv[:, : len(space.query_columns)], 1, (space.heads.queries, 2, -1))

        def turn_back() -> None:
            cosines, sines = space.rotary.index_select(0, ends.positions - seated.positions)[:, None].chunk(
                2, -1
            )
            first, second = queries.unbind(2)
            turned = first * cosines + second * sines, second * cosines - first * sines
            queries.copy_(torch.stack(turned, dim=2) / space.rotary[0, 0])  # YaRN scales the table.

        kernels.call(turn_back)
        window = self._sight.window and self._sight.window + block_rows  # It lies before the block.
        self._attend(qkv, cache, layer, ends, Sight(window, borrows=True))


class DFlash(BlockHead):
    def __init__(self, builder: Builder, target: Model, trail: Trail) -> None:
        super().__init__(builder, target, trail)
        spec = builder.load.spec
        assert isinstance(spec, DFlashSpec) and spec.drafting and spec.drafting.block
        self._spec, self._space, self._block_rows = spec, Workspace(builder), spec.drafting.block.rows
        self._embedding_scale = spec.embedding_scale * (
            target.embedding_scale if spec.scales_as_target else 1
        )
        self._taps = builder.buffer(len(spec.drafting.taps) * spec.hidden_size)
        self._join = builder.linear([whole("fc", spec.hidden_size)], self._taps.shape[1])
        self._context_gain, self._final_gain = builder.gain("hidden_norm"), builder.gain("norm")
        self._layers = [self._make_layer(builder, index) for index in range(spec.layers)]
        known = _known_tokens(builder, spec)
        self._biases = torch.full((spec.vocab_size,), -torch.inf, device=builder.kernels.device)
        self._biases.index_fill_(0, known.to(self._biases.device), 0)
        if rank := spec.drafting.block.markov_rank:
            stored = builder.checkpoint.read("markov_head.markov_w2.weight", len(known), rank)
            matrix = stored.new_zeros(spec.vocab_size, rank).index_copy_(0, known.to(stored.device), stored)
            self.markov = Markov(builder, "markov_head.markov_w1", matrix, rank)

    def _make_layer(self, builder: Builder, index: int) -> tuple[_BlockAttention, GatedMlp]:
        space, name = self._space, f"layers.{index}"
        window = self._spec.window if index in self._spec.windowed_layers else 0
        return (
            _BlockAttention(
                builder, space, f"{name}.input_layernorm", f"{name}.self_attn", window, space.rotary
            ),
            GatedMlp(builder, space, f"{name}.post_attention_layernorm", f"{name}.mlp"),
        )

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_pages(count, len(group.layers), self._space.heads)

    def absorb(self, batch: Batch, caches: Sequence[PagedCache], seated: Batch) -> None:
        taps, context = self._taps[: batch.rows], self._space.normed[: batch.rows]
        self._trail.recall(batch, taps)
        self._join(taps, context)
        self._kernels.rms_norm(context, self._context_gain, self._eps, context)
        for index, (attention, _) in enumerate(self._layers):
            attention.absorb(context, caches[0], index, seated)

    def run_blocks(self, tokens: Tensor, caches: Sequence[PagedCache], blocks: Blocks) -> None:
        embedded, hidden = self._target.embedded(tokens, blocks.within), self._space.hidden.whole

        def start() -> None:
            hidden[: len(embedded)] = embedded * self._embedding_scale

        self._kernels.call(start)
        for index, (attention, mlp) in enumerate(self._layers):
            if index in self._spec.causal_layers:
                attention(caches[0], index, blocks.seated)
            else:
                attention.see_whole_blocks(caches[0], index, blocks, self._block_rows)
            mlp(blocks.seated)

    def logits(self, rows: Tensor, count: int) -> Tensor:
        spec, normed = self._spec, self._space.normed[: len(rows)]
        self._kernels.rms_norm(self._space.hidden.whole, self._final_gain, self._eps, normed, rows)
        logits = self._target.project(normed)

        def adjust() -> None:
            logits.mul_(spec.logit_scale)
            if spec.logit_cap:
                logits.div_(spec.logit_cap).tanh_().mul_(spec.logit_cap)
            logits.add_(self._biases)

        if spec.logit_scale != 1 or spec.logit_cap or spec.known_tokens < spec.vocab_size:
            self._kernels.call(adjust)
        return logits


def _known_tokens(builder: Builder, spec: DFlashSpec) -> Tensor:
    """A smaller vocabulary is stored as each token's distance from its own index."""
    tokens = torch.arange(spec.known_tokens)
    if spec.known_tokens < spec.vocab_size:
        tokens += builder.checkpoint.read_indexes(
            "d2t", (spec.known_tokens,), spec.vocab_size - len(tokens) + 1
        )
    elif spec.known_tokens > spec.vocab_size:
        raise OperatorError(f"draft_vocab_size is more than the model's {spec.vocab_size} tokens.")
    return tokens
