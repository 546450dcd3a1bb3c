"""The memory that one rank of a DeepSeek model needs on a GPU. It mirrors `workers/models/deepseek`."""

from collections.abc import Iterator

from tf_actor.protocol.families.deepseek.shape import MIX_COLUMNS, SCORED_ROWS, STREAMS
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.footprint import FLOAT, HALF, Share
from tf_actor.protocol.settings import Settings


class DeepSeekShare(Share):
    def __init__(self, spec: ModelSpec, settings: Settings, rank: int) -> None:
        super().__init__(spec, settings, rank)
        assert spec.deepseek and spec.experts
        self._shape, self._experts, self._stored = spec.deepseek, spec.experts, spec.stored_format

    def _weights(self) -> int:
        spec, bits = self._spec, self._stored.bits if self._stored else None
        head = self._own(spec.vocab_size), spec.hidden_size
        ends = spec.vocab_size * self._own(spec.hidden_size) * HALF
        ends += _trellis(*head, bits[1]) if bits else self._matrix(*head, None)
        return ends + sum(size for layer in range(spec.layers) for size in self._layer(layer))

    def _layer(self, layer: int) -> Iterator[int]:
        hidden, experts = self._spec.hidden_size, self._experts
        yield (2 * 2 * MIX_COLUMNS * STREAMS + experts.count) * hidden * HALF  # two mixers and the router
        yield from (self._projection(*sides) for sides in self._attention(layer))
        for sides in *[(self._own(experts.width), hidden)] * 2, (self._own(hidden), experts.width):
            yield self._projection(*sides) + experts.count * self._projection(*sides, is_routed=True)
        if (engram := self._shape.engram) and layer in engram.layers:
            yield self._projection(self._own((STREAMS + 1) * hidden), engram.lookups * engram.width)

    def _attention(self, layer: int) -> Iterator[tuple[int, int]]:
        """The outputs and inputs of its matrices."""
        spec, shape, hidden, indexer = self._spec, self._shape, self._spec.hidden_size, self._shape.indexer
        group_inputs = spec.query_heads * spec.head_width // shape.output_groups
        yield from ((shape.query_rank, hidden), (self._queries, shape.query_rank), (spec.head_width, hidden))
        yield from [(shape.output_rank, group_inputs)] * (self._queries // group_inputs)
        yield self._own(hidden), shape.output_groups * shape.output_rank
        if layer in indexer.layers:
            yield from ((indexer.heads * indexer.width, shape.query_rank), (indexer.heads, hidden))
        if layer in shape.sources:
            width = spec.head_width + indexer.width * (layer in indexer.layers and not shape.is_v41)
            yield from [(shape.pooled_groups(layer) * width, hidden)] * min(2, shape.ratios[layer])

    def _projection(self, outputs: int, inputs: int, *, is_routed: bool = False) -> int:
        if self._stored is None:
            return self._matrix(outputs, inputs, None)
        if self._stored.bits:
            return _trellis(outputs, inputs, self._stored.bits[0])
        return self._matrix(outputs, inputs, "mxfp4" if is_routed and self._stored.fp4_experts else "fp8")

    def _buffers(self) -> int:
        spec, shape, limits = self._spec, self._shape, self._settings.scheduler
        indexer, streams = shape.indexer, STREAMS * spec.hidden_size
        carried = streams * HALF + (MIX_COLUMNS + indexer.chosen + indexer.candidate_blocks) * FLOAT
        attention = self._queries + shape.query_rank + shape.output_groups * shape.output_rank
        attention += indexer.heads * indexer.width + spec.head_width * (1 + 4 * FLOAT // HALF)
        width, chosen = self._experts.width, self._experts.chosen + 1  # and the shared one
        pairs = chosen * (self._own_sums(width) + width + 2 * self._own(width))
        sums = self._sums(shape.output_groups * shape.output_rank) + self._sums(width)
        recalled = (
            streams + spec.hidden_size + shape.engram.lookups * shape.engram.width if shape.engram else 0
        )
        row = carried + (spec.hidden_size + sums + attention + pairs + recalled) * HALF
        # While an EXL3 product runs, it holds its inputs, rotated for the gate and for the up matrix.
        passing = 2 * chosen * spec.hidden_size * HALF if self._is_exl3 else 0
        tables = 2 * shape.rotary_width * self._context + SCORED_ROWS * shape.most_scored(self._context)
        rows = limits.max_num_batched_tokens * (row + passing) + limits.parked_rows * carried
        return rows + tables * FLOAT + self._sampling()

    @property
    def _is_exl3(self) -> bool:
        return self._stored is not None and self._stored.encoding == "exl3"

    def _page_bytes(self) -> list[int]:
        groups = self._shape.records(self._spec.head_width)
        return [sum(record.page_bytes(HALF) for record in records.values()) for records in groups]


def _trellis(outputs: int, inputs: int, bits: float) -> int:
    return round(outputs * inputs * bits / 8) + (outputs + inputs) * HALF
