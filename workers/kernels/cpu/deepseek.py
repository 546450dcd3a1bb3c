"""`DeepSeekKernels` on a CPU, where everything is float32."""

import math
from functools import cached_property

from torch import Tensor

from tf_actor.protocol.deepseek import STREAMS, TRELLIS_BLOCK
from tf_actor.workers.kernels.cpu import experts, indexer, latents, matmul, trellis
from tf_actor.workers.kernels.cpu import streams as connections
from tf_actor.workers.kernels.cpu.recorder import MATMUL_BLOCK_ROWS, Recorder, bits, optional
from tf_actor.workers.kernels.cpu.tile import PANEL
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, MixShape, Picks, Rounding, Shelf, Steering
from tf_actor.workers.kernels.interface import Batch, Routing, strided
from tf_actor.workers.kernels.trellis import TrellisWeight, codebook

_Arguments = tuple[Tensor | int, ...]


class CpuDeepSeekKernels(DeepSeekKernels):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._add = recorder, recorder.add

    @cached_property
    def _codebook(self) -> Tensor:
        return codebook()

    def linear(self, x: Tensor, weight: TrellisWeight, out: Tensor, routing: Routing | None = None) -> None:
        inputs, outputs, rotated = weight.inputs, weight.outputs, self._recorder.room(x.numel())
        assert x.shape[1] == inputs and out.shape == (len(x), outputs)
        blocks = len(routing.blocks) if routing else math.ceil(len(x) / MATMUL_BLOCK_ROWS)
        rows = len(x), MATMUL_BLOCK_ROWS, *optional(routing.blocks if routing else None)
        before = *strided(x), weight.input_scales, inputs, True, rotated, inputs
        product = rotated, inputs, weight.words, weight.layout, self._codebook, *strided(out), outputs
        after = *strided(out), weight.output_scales, outputs, False, *strided(out)
        self._add(trellis.rotate, blocks * (inputs // TRELLIS_BLOCK), *rows, *before)
        self._add(trellis.multiply, blocks * (outputs // PANEL), *rows, *product)
        self._add(trellis.rotate, blocks * (outputs // TRELLIS_BLOCK), *rows, *after)

    def route(
        self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch, x: Tensor, out: Tensor
    ) -> Routing:
        rule = bits(steering.scale), optional(steering.bias)[0], *optional(steering.by_token)
        return self._recorder.route(experts.steer, scores, x, out, *rule, *strided(tokens), *_places(batch))

    def gate(self, gate: Tensor, up: Tensor, limit: float, out: Tensor) -> None:
        self._add(matmul.activate, len(out), *strided(gate), *strided(up), bits(limit), *_matrix(out))

    def weigh_streams(self, streams: Tensor, products: Tensor, shape: MixShape, mix: Tensor) -> None:
        shaping = shape.scales, shape.biases, shape.rounds, bits(shape.eps), bits(shape.norm_eps)
        self._add(connections.weigh, len(mix), *_matrix(streams), *strided(products), *shaping, *strided(mix))

    def collapse(self, streams: Tensor, mix: Tensor, out: Tensor) -> None:
        self._add(connections.collapse, len(out), *strided(streams), *strided(mix), *_matrix(out))

    def expand(self, update: Tensor, mix: Tensor, streams: Tensor) -> None:
        self._add(connections.expand, len(update), *strided(streams), *strided(mix), *_matrix(update))

    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, streams: Tensor) -> None:
        arguments = (
            *strided(streams),
            *strided(keys_and_value),
            weights,
            streams.shape[1] // STREAMS,
            bits(eps),
        )
        self._add(connections.recall, len(streams), *arguments)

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
        angles = *strided(rotary), batch.positions, ratio, direction
        self._add(latents.turn, len(x), *_matrix(x), width, *angles, rounding)

    def store(self, x: Tensor, shelf: Shelf, batch: Batch) -> None:
        self._add(latents.shelve, len(x), *_places(batch), *_pages(shelf), shelf.ratio, *_matrix(x))

    def pool(self, pending: Shelf, bias: Tensor | None, ratio: int, batch: Batch, out: Tensor) -> None:
        pooling = ratio, pending.width // (2 * out.shape[1]), *optional(bias)
        self._add(latents.pool, len(out), *_places(batch), *_pages(pending), *pooling, *_matrix(out))

    def score(
        self, queries: Tensor, weights: Tensor, keys: Shelf, among: Picks | None, batch: Batch, out: Tensor
    ) -> None:
        shares = self._recorder.team.size
        scored = *_places(batch), *_pages(keys), keys.ratio, *_picks(among)
        heads = *strided(queries), *_matrix(weights), keys.width
        self._add(indexer.score, len(queries) * shares, *scored, *heads, shares, *strided(out))

    def pick(
        self, scores: Tensor, ratio: int, among: Picks | None, batch: Batch, out: Picks, newest: bool
    ) -> None:
        scored = batch.positions, ratio, *_picks(among), *strided(scores)
        self._add(indexer.pick, batch.rows, *scored, *_picks(out), newest)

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
        older = (*strided(entries.rows), entries.table, entries.ratio) if entries else (0, 0, 0, 0)
        seen = *_places(batch), *_pages(recent), window, *older, *_picks(picks)[:3]
        self._add(
            latents.attend,
            len(queries) * len(sinks),
            *seen,
            *strided(queries),
            len(sinks),
            recent.width,
            sinks,
        )


def _matrix(matrix: Tensor) -> _Arguments:
    return *strided(matrix), matrix.shape[1]


def _places(batch: Batch) -> _Arguments:
    return batch.slots, batch.positions


def _pages(shelf: Shelf) -> _Arguments:
    return *strided(shelf.rows), *strided(shelf.table)


def _picks(picks: Picks | None) -> _Arguments:
    return (*_matrix(picks.indexes), picks.block) if picks else (0, 0, 0, 1)
