"""`DeepSeekKernels` in Triton. Each kernel that sums across threads has one tiling, whatever the batch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tf_actor.protocol.deepseek import STREAMS, TRELLIS_BLOCK
from tf_actor.workers.kernels.cuda import experts, indexer, latents, matmul, trellis
from tf_actor.workers.kernels.cuda import streams as connections
from tf_actor.workers.kernels.cuda.launcher import Launcher, widths
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, MixShape, Picks, Rounding, Shelf, Steering
from tf_actor.workers.kernels.interface import Batch, Routing, strided
from tf_actor.workers.kernels.trellis import TrellisWeight

_ROTATED_ROWS = 8
_STREAM_STEP = 1024
_TURNED_VALUES = 2048
_SCORING_STEP = 64
_PICKING_STEP = 512
_ATTENTION_TILING = {"TILE": 16, "STEP": 32, "num_warps": 8, "num_stages": 1}

_Arguments = tuple[object, ...]


class CudaDeepSeekKernels(DeepSeekKernels):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._launch = launcher, launcher.launch

    def linear(self, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None = None) -> None:
        inputs, outputs, empty = weight.inputs, weight.outputs, self._launcher.empty
        assert x.shape[1] == inputs and out.shape == (len(x), outputs)
        blocks = len(routing.blocks) if routing else cdiv(len(x), matmul.FEW_ROWS)
        tiles, rows = outputs // TRELLIS_BLOCK, (len(x), routing.blocks if routing else None)
        is_split = len(x) <= matmul.FEW_ROWS and blocks * tiles < self._launcher.wanted_programs
        splits = cdiv(inputs, trellis.SEGMENT) if is_split else 1
        rotated, partials = (
            empty(*x.shape, dtype=torch.float16),
            empty(splits, *out.shape, dtype=torch.float32),
        )
        before = *strided(x), 1, weight.input_scales, inputs, *strided(rotated), True
        product = rotated, inputs, weight.words, weight.layout, partials, outputs, trellis.SEGMENT
        after = partials, outputs, splits, weight.output_scales, outputs, *strided(out), False
        rotating, tiling = (matmul.FEW_ROWS, _ROTATED_ROWS), (matmul.FEW_ROWS, trellis.TILE_DEPTH)
        self._launch(trellis.rotate, (blocks, inputs // TRELLIS_BLOCK), *rows, *before, *rotating)
        self._launch(trellis.multiply_trellis, (blocks, tiles, splits), *rows, *product, *tiling, num_warps=8)
        self._launch(trellis.rotate, (blocks, tiles), *rows, *after, *rotating)

    def route(
        self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch, x: Tensor, out: Tensor
    ) -> Routing:
        rule = steering.scale, steering.bias, steering.by_token
        return self._launcher.route(experts.steer, scores, x, out, *rule, *strided(tokens), *_places(batch))

    def gate(self, gate: Tensor, up: Tensor, limit: float, out: Tensor) -> None:
        arguments = *strided(gate), *strided(up), float(limit), *strided(out)
        self._launch(matmul.activate, (len(out),), *arguments, **widths(out.shape[1]))

    def weigh_streams(self, streams: Tensor, products: Tensor, shape: MixShape, mix: Tensor) -> None:
        shaping = *strided(products), shape.scales, shape.biases, shape.eps, shape.norm_eps
        sizes = shape.rounds, streams.shape[1], _STREAM_STEP
        self._launch(connections.weigh, (len(mix),), *strided(streams), *shaping, *strided(mix), *sizes)

    def collapse(self, streams: Tensor, mix: Tensor, out: Tensor) -> None:
        self._across_streams(connections.collapse, streams, mix, out)

    def expand(self, update: Tensor, mix: Tensor, streams: Tensor) -> None:
        self._across_streams(connections.expand, streams, mix, update)

    def _across_streams(self, kernel: object, streams: Tensor, mix: Tensor, single: Tensor) -> None:
        (rows, width), arguments = single.shape, (*strided(streams), *strided(mix), *strided(single))
        self._launch(kernel, (rows, cdiv(width, _STREAM_STEP)), *arguments, width, _STREAM_STEP)

    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, streams: Tensor) -> None:
        arguments, grid = (*strided(streams), *strided(keys_and_value), weights, eps), (len(streams), STREAMS)
        self._launch(connections.recall, grid, *arguments, **widths(streams.shape[1] // STREAMS), num_warps=8)

    def turn(
        self,
        x: Tensor,
        width: int,
        rotary: Tensor,
        batch: Batch,
        ratio: int,
        direction: int,
        rounding: Rounding,
    ) -> None:
        heads = x.shape[1] // width
        tile = min(next_power_of_2(heads), _TURNED_VALUES // width)
        angles, shape = (rotary, batch.positions, ratio, direction), (rotary.shape[1], width, tile)
        self._launch(
            latents.turn, (len(x), cdiv(heads, tile)), *strided(x), heads, *angles, int(rounding), *shape
        )

    def store(self, x: Tensor, shelf: Shelf, batch: Batch) -> None:
        self._launch(
            latents.shelve, (len(x),), *_places(batch), *_pages(shelf), *strided(x), shelf.ratio, shelf.width
        )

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
        shape = window, entries.ratio if entries else 1, most, recent.width
        grid = len(queries), cdiv(heads, _ATTENTION_TILING["TILE"])
        self._launch(latents.attend_latents, grid, *tensors, *shape, **_ATTENTION_TILING)


def _places(batch: Batch) -> _Arguments:
    return batch.slots, batch.positions


def _pages(shelf: Shelf) -> _Arguments:
    return *strided(shelf.rows), *strided(shelf.table)


def _picks(picks: Picks | None) -> tuple[_Arguments, tuple[int, int]]:
    """Where they lie, and their shape."""
    return (strided(picks.indexes), (picks.most, picks.block)) if picks else ((None, 0), (0, 1))
