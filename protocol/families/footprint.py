"""The memory that one rank needs on a GPU, worked out from the model's shape alone."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.families.drafting import TRAIL_ROWS, Seating
from tf_actor.protocol.families.formats import FLOAT, HALF, ROUNDED, Exl3, Plain, rounded_head
from tf_actor.protocol.families.sharding import split_columns
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS, ModelSpec
from tf_actor.protocol.families.state import Recurrent, StateGroup, pool_pages
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import Settings


class Footprint(Struct, frozen=True):
    """Each part is in bytes."""

    weights: int
    buffers: int
    """Activations, parked chunks, logits and sampling state."""
    context: int
    """The KV cache of one sequence of the greatest length."""
    page_bytes: tuple[int, ...] = ()
    """A page of each state group takes so much."""

    def with_drafter(self, its: "Footprint") -> "Footprint":
        """Its seats are buffers here, since they do not grow with the KV cache."""
        return replace(
            self, weights=self.weights + its.weights, buffers=self.buffers + its.buffers + its.context
        )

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
        return Footprint(
            self._weights() + weights, self._buffers() + buffers, self._cache(), tuple(self._page_bytes())
        )

    def as_drafter(self, seating: Seating, slots: int) -> Footprint:
        """The target has so many slots. A head borrows its ends, and has matrices that join its inputs."""
        spec, drafting = self._spec, seating.drafting
        # A recurrent state is kept twice, since it is set aside while the drafter guesses.
        states, entries = 2 * (seating.seats + 1), seating.seats * pages_for(seating.positions)
        pages = (states if isinstance(group, Recurrent) else entries for group in spec.state_groups)
        cache = sum(count * size for count, size in zip(pages, self._page_bytes(), strict=True))
        if not drafting.taps:
            return Footprint(self._weights(), self._buffers() - self._sampling() // 2, cache)
        joined = len(drafting.taps) * spec.hidden_size if drafting.block else 2 * spec.hidden_size
        markov = 2 * spec.vocab_size * drafting.block.markov_rank if drafting.block else 0
        weights = sum(size for layer in range(spec.layers) for size in self._layer(layer))
        trail = (slots + 1) * TRAIL_ROWS * len(drafting.taps) * drafting.tap_width
        buffers = self._buffers() - self._sampling() + trail * HALF
        return Footprint(weights + (joined * self._own(spec.hidden_size) + markov) * HALF, buffers, cache)

    def _encoder(self) -> tuple[int, int]:
        """The weights and buffers of the image encoder, which every rank holds whole."""
        if (vision := self._spec.vision) is None:
            return 0, 0
        outputs = self._spec.hidden_size
        held = self._settings.scheduler.slots * vision.held_tokens * outputs
        return vision.weight_count(outputs) * HALF, (vision.buffer_count() + held) * HALF

    def _own(self, columns: int) -> int:
        return len(split_columns(columns, self._settings.workers.tp, self._spec.column_unit)[self._rank])

    def _weights(self) -> int:
        spec, is_whole = self._spec, self._settings.workers.tp == 1 and not self._settings.model.quantization
        embedding = spec.vocab_size * self._own(spec.hidden_size) * HALF
        head = self._head("lm_head")
        layers = sum(size for layer in range(spec.layers) for size in self._layer(layer))
        is_shared = spec.tied_embeddings and is_whole and spec.formats.of("lm_head") == Plain()
        return embedding + layers + (0 if is_shared else head)

    def _head(self, layer: str) -> int:
        spec, settings = self._spec, self._settings
        own = split_columns(spec.vocab_size, settings.workers.tp, spec.column_unit)[self._rank]
        if (format := spec.formats.of(layer)) != Plain():
            return format.nbytes(len(own), spec.hidden_size)
        pieces = rounded_head(settings.model.quantization, spec.vocab_size, own)
        return sum(format.nbytes(len(outputs), spec.hidden_size) for outputs, format in pieces)

    def _layer(self, layer: int) -> Iterator[int]:
        spec, hidden, name = self._spec, self._spec.hidden_size, f"{self._spec.root}.layers.{layer}"
        yield from self.attention(f"{name}.self_attn")
        if not (spec.experts and spec.has_experts(layer)):
            yield self._mlp(f"{name}.mlp", spec.intermediate_size)
            return
        count, width = spec.experts.count, spec.experts.width
        yield count * (hidden * HALF + self._mlp(f"{name}.mlp.experts.0", width))
        yield count * spec.experts.biased * (2 * self._own(width) + self._own(hidden)) * FLOAT

    def attention(self, name: str, projections: int = 3) -> Iterator[int]:
        """Its output matrix, and the first so many of those for queries, keys and values."""
        spec, hidden = self._spec, self._spec.hidden_size
        for letter, outputs in zip(
            "qkv"[:projections], (self._queries, self._keys, self._keys), strict=False
        ):
            yield self._matrix(f"{name}.{letter}_proj", outputs, hidden)
        yield self._matrix(f"{name}.o_proj", self._own(hidden), spec.query_heads * spec.head_width)

    def attention_row(self) -> int:
        """The values in attention's buffers, for one row."""
        attended = self._spec.query_heads * self._spec.head_width
        return self._queries + 2 * self._keys + attended + self._sums(attended)

    def _mlp(
        self, name: str, width: int, layers: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    ) -> int:
        hidden, (gate, up, down) = self._spec.hidden_size, (f"{name}.{layer}" for layer in layers)
        gate_and_up = sum(self._matrix(layer, self._own(width), hidden) for layer in (gate, up))
        return gate_and_up + self._matrix(down, self._own(hidden), width)

    def _matrix(self, layer: str, outputs: int, inputs: int) -> int:
        format = self._spec.formats.of(layer)
        return (ROUNDED[self._settings.model.quantization] if format == Plain() else format).nbytes(
            outputs, inputs
        )

    def _gated_apart(self, width: int) -> int:
        """EXL3 multiplies by the gate and the up matrix apart, and rotates a copy of the inputs for each."""
        is_apart = isinstance(self._spec.formats.layers, Exl3)
        return 2 * (self._own(width) + self._spec.hidden_size) * is_apart

    def _buffers(self) -> int:
        spec, limits = self._spec, self._settings.scheduler
        row = 2 * spec.hidden_size + self.attention_row()
        row += spec.intermediate_size + self._sums(spec.intermediate_size)
        row += self._gated_apart(spec.intermediate_size)
        if experts := spec.experts:
            pair = self._own_sums(experts.width) + experts.width + self._gated_apart(experts.width)
            row += self._sums(experts.width) + experts.chosen * pair
        activations = limits.max_num_batched_tokens * row + limits.parked_rows * spec.hidden_size
        return activations * HALF + spec.rotated_width * self._context * FLOAT + self._sampling()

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
        return [self.page_bytes(group) for group in self._spec.state_groups]

    def page_bytes(self, group: StateGroup) -> int:
        value = 1 if self._settings.model.kv_cache_dtype == "fp8" else HALF
        return len(group.layers) * PAGE_TOKENS * 2 * self._keys * value
