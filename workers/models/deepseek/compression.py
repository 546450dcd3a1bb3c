"""Making entries out of groups of tokens, and picking those that a row attends to."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import SCORED_ROWS
from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Batch, PagedCache
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.deepseek.space import Space


class Shelver:
    """Rotates and rounds a layer's rows of one purpose, and stores them."""

    def __init__(self, builder: Builder, space: Space, layer: int, purpose: str, rounding: Rounding) -> None:
        self._kernels, self._pages, self._place = space.own_kernels, space.pages, (layer, purpose)
        self._rotary = space.rotary if space.spec.ratios[layer] else space.plain_rotary
        self._rounding = rounding if space.spec.is_v41 else Rounding.NONE

    def __call__(self, x: Tensor, caches: Sequence[PagedCache], batch: Batch) -> None:
        shelf = self._pages.shelf(caches, *self._place)
        self._kernels.store(x, shelf, batch, self._rotary, self._rounding)


class Compressor:
    """Gives each row that ends a group the group's normalised mean. Other rows get values that are never stored."""

    def __init__(
        self, builder: Builder, space: Space, prefix: str, layer: int, purpose: str, width: int
    ) -> None:
        spec = space.spec
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._place, self._ratio = (layer, f"pending {purpose}"), spec.ratios[layer]
        self._columns = columns = spec.pooled_groups(layer) * width
        self._values = builder.linear([whole(f"{prefix}.wkv", columns)], spec.hidden_size)
        self._gates = (
            builder.linear([whole(f"{prefix}.wgate", columns)], spec.hidden_size) if self._ratio > 1 else None
        )
        self._bias = None if spec.is_v41 else builder.floats(f"{prefix}.ape", self._ratio, columns)
        self._gain = builder.floats(f"{prefix}.norm.weight", width)

    def __call__(self, out: Tensor, caches: Sequence[PagedCache], batch: Batch) -> None:
        kernels, normed = self._kernels, self._space.normed[: batch.rows]
        if self._gates is None:
            self._values(normed, out)
        else:
            pending = self._space.pending[: batch.rows, : 2 * self._columns]
            shelf = self._space.pages.shelf(caches, *self._place)
            self._values(normed, pending[:, : self._columns])
            self._gates(normed, pending[:, self._columns :])
            self._space.own_kernels.store(pending, shelf, batch)
            self._space.own_kernels.pool(shelf, self._bias, self._ratio, batch, out)
        kernels.rms_norm(out, self._gain, self._eps, out)


class Source:
    """Stores a layer's entries, and their keys if it has an indexer."""

    def __init__(self, builder: Builder, space: Space, prefix: str, layer: int) -> None:
        spec, indexer = builder.load.spec, space.spec.indexer
        self._kernels, self._space, self._eps = builder.kernels, space, spec.norm_eps
        self._entries = Compressor(builder, space, f"{prefix}.compressor", layer, "entries", spec.head_width)
        self._store_entries = Shelver(builder, space, layer, "entries", Rounding.NVFP4)
        self._store_keys = Shelver(builder, space, layer, "keys", Rounding.MXFP4)
        self._own_keys = None
        if space.spec.is_v41:
            self._to_keys = builder.linear([whole(f"{prefix}.indexer.wk", indexer.width)], spec.head_width)
            self._key_gain = builder.floats(f"{prefix}.indexer.k_norm.weight", indexer.width)
        elif layer in indexer.layers:
            self._own_keys = Compressor(
                builder, space, f"{prefix}.indexer.compressor", layer, "keys", indexer.width
            )

    def __call__(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        entries, keys = self._space.latent[: batch.rows], self._space.index.key[: batch.rows]
        self._entries(entries, caches, batch)
        if self._space.spec.is_v41:  # from the entries, before those are rotated
            self._to_keys(entries, keys)
            self._kernels.rms_norm(keys, self._key_gain, self._eps, keys)
            self._store_keys(keys, caches, batch)
        elif self._own_keys:
            self._own_keys(keys, caches, batch)
            self._store_keys(keys, caches, batch)
        self._store_entries(entries, caches, batch)


class Picker:
    """An indexer. It leaves out the constant factors of its scores, which change no choice."""

    def __init__(self, builder: Builder, space: Space, prefix: str, layer: int) -> None:
        spec, indexer = space.spec, space.spec.indexer
        self._kernels, self._space, self._source = builder.kernels, space, spec.source_of(layer)
        self._queries = builder.linear(
            [whole(f"{prefix}.wq_b", indexer.heads * indexer.width)], spec.query_rank
        )
        weights = whole(f"{prefix}.weights_proj", indexer.heads)
        self._weights = builder.linear([weights], builder.load.spec.hidden_size, exact=True)
        self._rounding = Rounding.MXFP4 if spec.is_v41 else Rounding.NONE
        self._is_confined = indexer.is_confined(layer)
        self._picks_candidates = layer == indexer.candidate_layer

    def __call__(self, caches: Sequence[PagedCache], batch: Batch) -> None:
        kernels, space, index = self._space.own_kernels, self._space, self._space.index
        keys, queries = space.pages.shelf(caches, self._source, "keys"), index.queries[: batch.rows]
        self._queries(space.low_queries[: batch.rows], queries)
        kernels.turn(queries, keys.width, space.rotary, batch, self._rounding)
        self._weights(space.normed[: batch.rows], index.weights[: batch.rows])
        for first in range(0, batch.rows, SCORED_ROWS):
            rows = slice(first, min(batch.rows, first + SCORED_ROWS))
            band = replace(batch, slots=batch.slots[rows], positions=batch.positions[rows])
            among = index.candidates[rows] if self._is_confined else None
            kernels.score(queries[rows], index.weights[rows], keys, among, band, index.scores)
            kernels.pick(index.scores, keys.ratio, among, band, index.picks[rows], newest=False)
            if self._picks_candidates:
                kernels.pick(index.scores, keys.ratio, None, band, index.candidates[rows], newest=True)
