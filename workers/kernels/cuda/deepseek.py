"""`DeepSeekKernels` in Triton. Each kernel that sums across threads has one tiling, whatever the batch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tf_actor.protocol.families.deepseek.shape import STREAMS, TRELLIS_BLOCK
from tf_actor.workers.formats.exl3 import TrellisWeight
from tf_actor.workers.kernels.cuda import experts, indexer, latents, matmul, trellis
from tf_actor.workers.kernels.cuda import streams as connections
from tf_actor.workers.kernels.cuda.launcher import COLUMN_STEP, Launcher, blocks_of, widths
from tf_actor.workers.kernels.cuda.tiles import FEW_ROWS, MANY_ROWS
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Picks, Rounding, Shelf, Steering, Weighing
from tf_actor.workers.kernels.interface import Batch, Routing, count_parts, parted, strided

_TURNED_VALUES = 2048
_SCORING_STEP = 64
_PICKING_STEP = 512
_ATTENTION_TILING = {"TILE": 16, "STEP": 32, "num_warps": 8, "num_stages": 2}

_Arguments = tuple[object, ...]


class CudaDeepSeekKernels(DeepSeekKernels):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._launch = launcher, launcher.launch

    def linear(self, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None = None) -> None:
        parts, rows, inputs, outputs = count_parts(x), out.shape[-2], weight.inputs, weight.outputs
        assert (x.shape[-1], out.shape[-1]) == (inputs, outputs)
        tiling = trellis.TILINGS[
            routing.block_rows if routing else FEW_ROWS if rows <= FEW_ROWS else MANY_ROWS
        ]
        (count, blocks, sources), tiles = blocks_of(rows, routing, tiling), outputs // TRELLIS_BLOCK
        shape = {"INPUTS": inputs, "EXPERTS": len(weight.layout) // parts}
        rotated = self._launcher.empty(parts, rows, inputs, dtype=torch.float16)
        before = *parted(x), rows, blocks, sources, weight.input_scales, rotated
        self._launch(
            trellis.rotate_inputs, (count, inputs // TRELLIS_BLOCK, parts), *before, **shape, ROWS=tiling.rows
        )

        # A row's experts give programs enough, so their sums need no segments.
        segment = inputs if routing else trellis.SEGMENT
        is_split = count * tiles * parts < self._launcher.wanted_programs
        splits = cdiv(inputs, segment) if is_split else 1
        partials = (
            self._launcher.empty(splits, parts, rows, outputs, dtype=torch.float32) if splits > 1 else None
        )
        after = weight.output_scales, *parted(out), outputs
        product = rotated, rows, blocks, weight.words.view(torch.uint32), weight.layout, partials, *after
        grid = count * tiles, parts, splits
        shape |= {"SEGMENT": segment, "IS_WIDE": weight.most_bits > trellis.NARROW_BITS}
        self._launch(trellis.multiply_trellis, grid, *product, **shape, **tiling.constants)
        if splits > 1:
            grid = tiles, parts, cdiv(rows, trellis.ROTATED_ROWS)
            self._launch(trellis.add_segments, grid, partials, rows, *after, splits)

    def route(self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch) -> Routing:
        shared = int(steering.has_shared)
        counts = steering.chosen + shared, scores.shape[1] + shared
        rule = shared, steering.scale, steering.bias, steering.by_token
        return self._launcher.route(
            experts.steer, scores, batch, *counts, *rule, *strided(tokens), *_places(batch)
        )

    def gate(self, gate: Tensor, up: Tensor, limit: float, out: Tensor) -> None:
        arguments = *strided(gate), *strided(up), float(limit), *strided(out)
        self._launch(matmul.activate, (len(out),), *arguments, **widths(out.shape[1]))

    def enter(
        self,
        streams: Tensor,
        weighing: Weighing | None,
        mix: Tensor,
        gain: Tensor,
        eps: float,
        out: Tensor,
        rows: Tensor | None = None,
    ) -> None:
        arguments = *strided(streams), rows, *_weighing(weighing), *strided(mix), gain, eps, *strided(out)
        self._launch(connections.enter, (len(out),), *arguments, **widths(out.shape[1]), num_warps=8)

    def expand(self, update: Tensor, mix: Tensor, streams: Tensor) -> None:
        width = update.shape[-1]
        arguments = *strided(streams), *strided(mix), *parted(update), count_parts(update), width, COLUMN_STEP
        self._launch(connections.expand, (len(streams), cdiv(width, COLUMN_STEP)), *arguments)

    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, streams: Tensor) -> None:
        arguments, grid = (*strided(streams), *strided(keys_and_value), weights, eps), (len(streams), STREAMS)
        self._launch(connections.recall, grid, *arguments, **widths(streams.shape[1] // STREAMS), num_warps=8)

    def turn(self, x: Tensor, width: int, rotary: Tensor, batch: Batch, rounding: Rounding) -> None:
        heads = x.shape[1] // width
        tile = min(next_power_of_2(heads), _TURNED_VALUES // width)
        arguments = *strided(x), heads, batch.positions, *_angles(rotary), int(rounding), width, tile
        self._launch(latents.turn, (len(x), cdiv(heads, tile)), *arguments)

    def store(
        self,
        x: Tensor,
        shelf: Shelf,
        batch: Batch,
        rotary: Tensor | None = None,
        rounding: Rounding = Rounding.NONE,
    ) -> None:
        arguments = *_places(batch), *_pages(shelf), *strided(x), *_angles(rotary), int(rounding)
        self._launch(latents.shelve, (len(x),), *arguments, shelf.ratio, shelf.width)

    def pool(self, pending: Shelf, bias: Tensor | None, ratio: int, batch: Batch, out: Tensor) -> None:
        shape = ratio, pending.width // (2 * out.shape[1]), out.shape[1]
        self._launch(
            latents.pool, (len(out),), *_places(batch), *_pages(pending), bias, *strided(out), *shape
        )

    def score(
        self, queries: Tensor, weights: Tensor, keys: Shelf, among: Picks | None, batch: Batch, out: Tensor
    ) -> None:
        (rows, heads), (candidates, candidate_shape) = weights.shape, _picks(among)
        # Enough shares that one long context among short ones still spreads over the GPU.
        grid = rows, max(1, self._launcher.wanted_programs // min(rows, 4))
        tensors = (
            *_places(batch),
            *_pages(keys),
            *candidates,
            *strided(queries),
            *strided(weights),
            *strided(out),
        )
        shape = keys.ratio, *candidate_shape, heads, widths(heads)["PADDED"], keys.width, _SCORING_STEP
        self._launch(indexer.score, grid, *tensors, *shape, num_stages=2)

    def pick(
        self, scores: Tensor, ratio: int, among: Picks | None, batch: Batch, out: Picks, newest: bool
    ) -> None:
        candidates, candidate_shape = _picks(among)
        tensors = batch.positions, *candidates, *strided(scores), *strided(out.indexes)
        shape = ratio, *candidate_shape, out.most, out.block, newest, _PICKING_STEP
        self._launch(indexer.pick, (batch.rows,), *tensors, *shape, num_warps=8)

    def attend(
        self,
        queries: Tensor,
        rotary: Tensor,
        sinks: Tensor,
        recent: Shelf,
        window: int,
        entries: Shelf | None,
        picks: Picks | None,
        batch: Batch,
    ) -> None:
        older = (*strided(entries.rows), entries.table) if entries else (None, 0, None)
        (indexes, (most, _)), heads = _picks(picks), len(sinks)
        tensors = *_places(batch), *_pages(recent), *older, *indexes, *strided(queries), heads, sinks
        shape = *_angles(rotary), window, entries.ratio if entries else 1, most, recent.width
        grid = len(queries), cdiv(heads, _ATTENTION_TILING["TILE"])
        self._launch(latents.attend_latents, grid, *tensors, *shape, **_ATTENTION_TILING)


def _places(batch: Batch) -> _Arguments:
    return batch.slots, batch.positions


def _angles(rotary: Tensor | None) -> _Arguments:
    return rotary, 0 if rotary is None else rotary.shape[1]


def _weighing(weighing: Weighing | None) -> _Arguments:
    if weighing is None:
        return (None,) * 8
    shaping = weighing.scales, weighing.biases, weighing.eps
    return *strided(weighing.products), *shaping, *strided(weighing.mix), weighing.rounds


def _pages(shelf: Shelf) -> _Arguments:
    return *strided(shelf.rows), *strided(shelf.table)


def _picks(picks: Picks | None) -> tuple[_Arguments, tuple[int, int]]:
    """Where they lie, and their shape."""
    return (strided(picks.indexes), (picks.most, picks.block)) if picks else ((None, 0), (0, 1))
