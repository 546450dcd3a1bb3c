"""The memory that one rank of a DeepSeek model needs on a GPU. It mirrors `workers/models/deepseek`."""

from collections.abc import Iterator

from tf_actor.protocol.families.deepseek.shape import MIX_COLUMNS, RESIDUALS, SCORED_ROWS, DeepSeekSpec
from tf_actor.protocol.families.footprint import Share
from tf_actor.protocol.families.formats import FLOAT, HALF
from tf_actor.protocol.settings import Settings

_EXPERT = "w1", "w3", "w2"


class DeepSeekShare(Share):
    _spec: DeepSeekSpec

    def __init__(self, spec: DeepSeekSpec, settings: Settings, rank: int) -> None:
        super().__init__(spec, settings, rank)
        assert spec.experts
        self._experts = spec.experts

    def _weights(self) -> int:
        spec = self._spec
        ends = spec.vocab_size * self._own(spec.hidden_size) * HALF
        ends += self._head("head")
        return ends + sum(size for layer in range(spec.layers) for size in self._layer(layer))

    def _layer(self, layer: int) -> Iterator[int]:
        hidden, experts, name = self._spec.hidden_size, self._experts, self._spec.layer_name(layer)
        yield (2 * 2 * MIX_COLUMNS * RESIDUALS + experts.count) * hidden * HALF  # two mixers and the router
        yield from (self._matrix(f"{name}.attn.{own}", *sides) for own, *sides in self._attention(layer))
        yield self._mlp(f"{name}.ffn.shared_experts", experts.width, _EXPERT)
        yield experts.count * self._mlp(f"{name}.ffn.experts.0", experts.width, _EXPERT)
        if (engram := self._spec.engram) and layer in engram.layers:
            outputs = self._own((RESIDUALS + 1) * hidden)
            yield self._matrix(f"{name}.engram.wkv", outputs, engram.lookups * engram.width)

    def _attention(self, layer: int) -> Iterator[tuple[str, int, int]]:
        """The names, outputs and inputs of its matrices."""
        spec, hidden, indexer = self._spec, self._spec.hidden_size, self._spec.indexer
        group_inputs = spec.query_heads * spec.head_width // spec.output_groups
        yield from (("wq_a", spec.query_rank, hidden), ("wq_b", self._queries, spec.query_rank))
        yield "wkv", spec.head_width, hidden
        yield from [("wo_a", spec.output_rank, group_inputs)] * (self._queries // group_inputs)
        yield "wo_b", self._own(hidden), spec.output_groups * spec.output_rank
        if layer in indexer.layers:
            yield "indexer.wq_b", indexer.heads * indexer.width, spec.query_rank
            yield "indexer.weights_proj", indexer.heads, hidden
        if layer in spec.sources:
            width = spec.head_width + indexer.width * (layer in indexer.layers and not spec.is_v41)
            yield from [("compressor.wkv", spec.pooled_groups(layer) * width, hidden)] * min(
                2, spec.ratios[layer]
            )

    def _buffers(self) -> int:
        spec, limits = self._spec, self._settings.scheduler
        indexer, residuals = spec.indexer, RESIDUALS * spec.hidden_size
        carried = residuals * HALF + (2 * MIX_COLUMNS + indexer.chosen + indexer.candidate_blocks) * FLOAT
        attention = self._queries + spec.query_rank + spec.output_groups * spec.output_rank
        attention += indexer.heads * indexer.width + spec.head_width * (1 + 4 * FLOAT // HALF)
        width, chosen = self._experts.width, self._experts.chosen + 1  # and the shared one
        pairs = chosen * (self._own_sums(width) + width + self._gated_apart(width))
        sums = self._sums(spec.output_groups * spec.output_rank) + self._sums(width)
        recalled = (
            residuals + spec.hidden_size + spec.engram.lookups * spec.engram.width if spec.engram else 0
        )
        row = carried + (spec.hidden_size + sums + attention + pairs + recalled) * HALF
        tables = 2 * spec.rotary_width * self._context + SCORED_ROWS * spec.most_scored(self._context)
        rows = limits.max_num_batched_tokens * row + limits.parked_rows * carried
        return rows + tables * FLOAT + self._sampling()

    def _page_bytes(self) -> list[int]:
        groups = self._spec.records()
        return [sum(record.page_bytes(HALF) for record in records.values()) for records in groups]
