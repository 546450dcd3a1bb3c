"""The memory that one rank needs on a GPU, worked out from the model's shape alone."""

from collections.abc import Iterator

from msgspec import Struct

from tf_actor.protocol.families.formats import FLOAT, HALF, Format, Int8, Plain
from tf_actor.protocol.families.sharding import split_columns
from tf_actor.protocol.families.spec import HELD_TILES, MAX_SCORED_ROWS, ModelSpec
from tf_actor.protocol.families.state import pool_pages
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import Settings


class Footprint(Struct, frozen=True):
    """Each part is in bytes."""

    weights: int
    buffers: int
    """Activations, parked chunks, logits and sampling state."""
    context: int
    """The KV cache of one sequence of the greatest length."""

    @property
    def total(self) -> int:
        return self.weights + self.buffers + self.context


class Share:
    """One rank's part of a model."""

    def __init__(self, spec: ModelSpec, settings: Settings, rank: int) -> None:
        self._spec, self._settings, self._rank = spec, settings, rank
        queries, keys = spec.split_heads(settings.workers.tp)[rank]
        self._queries, self._keys = len(queries) * spec.head_width, len(keys) * spec.head_width
        self._context = settings.model.max_model_len or spec.context

    def footprint(self) -> Footprint:
        weights, buffers = self._encoder()
        return Footprint(self._weights() + weights, self._buffers() + buffers, self._cache())

    def _encoder(self) -> tuple[int, int]:
        """The weights and buffers of the image encoder, which every rank holds whole."""
        if (vision := self._spec.vision) is None:
            return 0, 0
        width, inner, patch = vision.hidden_size, vision.intermediate_size, 3 * vision.patch_size**2
        ends = patch + vision.patches + vision.merged**2 * self._spec.hidden_size
        weights = width * (vision.layers * (4 * width + 2 * inner) + ends)
        # A patch's hidden state, scratch, qkv, two layers of keys and values, and place in a square.
        under_way = vision.patches * (10 * width + inner + patch)
        held = self._settings.scheduler.slots * HELD_TILES * vision.tile_tokens * self._spec.hidden_size
        return weights * HALF, (under_way + held) * HALF

    def _own(self, columns: int) -> int:
        return len(split_columns(columns, self._settings.workers.tp, self._spec.column_unit)[self._rank])

    def _weights(self) -> int:
        spec, is_whole = self._spec, self._settings.workers.tp == 1 and not self._settings.model.quantization
        embedding = spec.vocab_size * self._own(spec.hidden_size) * HALF
        head = self._matrix(self._own(spec.vocab_size), spec.hidden_size, spec.formats.head)
        layers = sum(size for layer in range(spec.layers) for size in self._layer(layer))
        return embedding + layers + (0 if spec.tied_embeddings and is_whole else head)

    def _layer(self, layer: int) -> Iterator[int]:
        spec, hidden, dense = self._spec, self._spec.hidden_size, self._spec.formats.layers
        yield self._matrix(self._queries + 2 * self._keys, hidden, dense)
        yield self._matrix(self._own(hidden), spec.query_heads * spec.head_width, dense)
        if not (spec.experts and spec.has_experts(layer)):
            yield self._mlp(spec.intermediate_size, dense)
            return
        count, width = spec.experts.count, spec.experts.width
        yield count * (hidden * HALF + self._mlp(width, spec.formats.routed_experts))
        yield count * spec.experts.biased * (2 * self._own(width) + self._own(hidden)) * FLOAT

    def _mlp(self, width: int, format: Format) -> int:
        hidden = self._spec.hidden_size
        gate_and_up = self._matrix(2 * self._own(width), hidden, format)
        return gate_and_up + self._matrix(self._own(hidden), width, format)

    def _matrix(self, outputs: int, inputs: int, format: Format) -> int:
        is_rounded = format == Plain() and self._settings.model.quantization
        return (Int8() if is_rounded else format).nbytes(outputs, inputs)

    def _buffers(self) -> int:
        spec, limits = self._spec, self._settings.scheduler
        row = 2 * spec.hidden_size + self._queries + 2 * self._keys + spec.query_heads * spec.head_width
        row += self._sums(spec.query_heads * spec.head_width)
        row += spec.intermediate_size + self._sums(spec.intermediate_size)
        if experts := spec.experts:
            pair = self._own_sums(experts.width) + experts.width
            row += self._sums(experts.width) + experts.chosen * pair
        activations = limits.max_num_batched_tokens * row + limits.parked_rows * spec.hidden_size
        return activations * HALF + spec.head_width * self._context * FLOAT + self._sampling()

    def _sums(self, inputs: int) -> int:
        """The results of a product that ends a block, for one row."""
        parts = self._spec.summed_parts(inputs, self._settings.model.quantization)
        return len(parts) * self._spec.hidden_size

    def _own_sums(self, inputs: int) -> int:
        return self._sums(inputs) // self._settings.workers.tp

    def _sampling(self) -> int:
        """Logits and their adjusted copy for each output, then bias, counts and tokens for each slot."""
        slots = self._settings.scheduler.slots
        by_token = 2 * (slots + MAX_SCORED_ROWS) + 2 * slots
        return (by_token * self._spec.vocab_size + slots * self._context) * FLOAT

    def _cache(self) -> int:
        limits, whole = self._settings.scheduler, pages_for(self._context)
        rows = limits.parked_rows + limits.max_num_batched_tokens
        pools = pool_pages(self._spec.state_groups, whole, limits.slots, rows)
        return sum(pages * size for pages, size in zip(pools, self._page_bytes(), strict=True))

    def _page_bytes(self) -> list[int]:
        """Return one size for each state group."""
        return [len(group.layers) * PAGE_TOKENS * 2 * self._keys * HALF for group in self._spec.state_groups]
