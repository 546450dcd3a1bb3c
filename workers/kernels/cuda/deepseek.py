"""`DeepSeekKernels` in Triton. Each kernel that sums across threads has one tiling, whatever the batch."""

import torch
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.workers.kernels.cuda import connections, experts, indexer, latents
from tf_actor.workers.kernels.cuda.dispatch import COLUMN_STEP, Dispatcher, widths
from tf_actor.workers.kernels.cuda.tiles import cdiv, next_power_of_2
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Picks, Rounding, Shelf, Steering, Weighing
from tf_actor.workers.kernels.interface import Batch, Routing, count_parts, parted, strided

_TURNED_VALUES = 2048
_SCORING_STEP = 64
_PICKING_STEP, _PICKED_SCORES = 4096, 32_768
_ATTENTION_TILING = {"TILE": 16, "num_warps": 8, "num_stages": 2}

_Arguments = tuple[object, ...]


class CudaDeepSeekKernels(DeepSeekKernels):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._launch = dispatcher, dispatcher.launch

    def route(self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch) -> Routing:
        shared = int(steering.has_shared)
        counts = steering.chosen + shared, scores.shape[1] + shared
        rule = shared, steering.scale, steering.bias, steering.by_token
        return self._dispatcher.route(
            experts.steer, scores, batch, *counts, *rule, *strided(tokens), *batch.places
        )

    def enter(
        self,
        residuals: Tensor,
        weighing: Weighing | None,
        mix: Tensor,
        gain: Tensor,
        eps: float,
        out: Tensor,
        rows: Tensor | None = None,
    ) -> None:
        arguments = *strided(residuals), rows, *_weighing(weighing), *strided(mix), gain, eps, *strided(out)
        self._launch(connections.enter, (len(out),), *arguments, **widths(out.shape[1]), num_warps=8)

    def expand(self, update: Tensor, mix: Tensor, residuals: Tensor) -> None:
        width = update.shape[-1]
        parts = *parted(update), count_parts(update)
        arguments = *strided(residuals), *strided(mix), *parts, width, COLUMN_STEP
        self._launch(connections.expand, (len(residuals), cdiv(width, COLUMN_STEP)), *arguments)

    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, residuals: Tensor) -> None:
        arguments = *strided(residuals), *strided(keys_and_value), weights, eps
        grid, width = (len(residuals), RESIDUALS), residuals.shape[1] // RESIDUALS
        self._launch(connections.recall, grid, *arguments, **widths(width), num_warps=8)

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
        arguments = *batch.places, *shelf.pages, *strided(x), *_angles(rotary), int(rounding)
        self._launch(latents.shelve, (len(x),), *arguments, shelf.ratio, shelf.width)

    def pool(self, pending: Shelf, bias: Tensor | None, ratio: int, batch: Batch, out: Tensor) -> None:
        shape = ratio, pending.width // (2 * out.shape[1]), out.shape[1]
        self._launch(latents.pool, (len(out),), *batch.places, *pending.pages, bias, *strided(out), *shape)

    def score(
        self, queries: Tensor, weights: Tensor, keys: Shelf, among: Picks | None, batch: Batch, out: Tensor
    ) -> None:
        (rows, heads), (candidates, candidate_shape) = weights.shape, _picks(among)
        # Enough shares that one long context among short ones still spreads over the GPU.
        grid = rows, max(1, self._dispatcher.wanted_programs // min(rows, 4))
        scored = *batch.places, *keys.pages, *candidates
        tensors = *scored, *strided(queries), *strided(weights), *strided(out)
        shape = keys.ratio, *candidate_shape, heads, widths(heads)["PADDED"], keys.width, _SCORING_STEP
        self._launch(indexer.score, grid, *tensors, *shape, num_stages=2)

    def pick(
        self, scores: Tensor, ratio: int, among: Picks | None, batch: Batch, out: Picks, newest: bool
    ) -> None:
        candidates, candidate_shape = _picks(among)
        units = cdiv(scores.shape[1], out.block)
        step = min(_PICKING_STEP, _PICKED_SCORES // out.block, widths(units)["PADDED"])
        shortlists = self._dispatcher.empty(
            batch.rows, 2, out.most * (cdiv(units, step) + 1), dtype=torch.int32
        )
        tensors = batch.positions, *candidates, *strided(scores), shortlists, *strided(out.indexes)
        shape = ratio, *candidate_shape, out.most, out.block, newest, step, shortlists.shape[2]
        self._launch(indexer.pick, (batch.rows,), *tensors, *shape, num_warps=16)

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
        tensors = *batch.places, *recent.pages, *older, *indexes, *strided(queries), heads, sinks
        shape = *_angles(rotary), window, entries.ratio if entries else 1, most, recent.width
        grid = len(queries), cdiv(heads, _ATTENTION_TILING["TILE"])
        step = 64 if self._dispatcher.has_warp_groups else 32  # others have too little shared memory
        self._launch(latents.attend_latents, grid, *tensors, *shape, STEP=step, **_ATTENTION_TILING)


def _angles(rotary: Tensor | None) -> _Arguments:
    return rotary, 0 if rotary is None else rotary.shape[1]


def _weighing(weighing: Weighing | None) -> _Arguments:
    if weighing is None:
        return (None,) * 8
    shaping = weighing.scales, weighing.biases, weighing.eps
    return *strided(weighing.products), *shaping, *strided(weighing.mix), weighing.rounds


def _picks(picks: Picks | None) -> tuple[_Arguments, tuple[int, int]]:
    """Where they lie, and their shape."""
    return (strided(picks.indexes), (picks.most, picks.block)) if picks else ((None, 0), (0, 1))
