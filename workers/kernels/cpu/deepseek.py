"""`DeepSeekKernels` on a CPU, where everything is float32."""

from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.workers.kernels.cpu import connections, experts, indexer, latents, norm
from tf_actor.workers.kernels.cpu.recorder import Recorder, bits, optional
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Picks, Rounding, Shelf, Steering, Weighing
from tf_actor.workers.kernels.interface import Batch, Routing, count_parts, parted, strided

_Arguments = tuple[Tensor | int, ...]


class CpuDeepSeekKernels(DeepSeekKernels):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._add = recorder, recorder.add

    def route(self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch) -> Routing:
        shared = steering.has_shared
        counts = steering.chosen + shared, scores.shape[1] + shared
        rule = shared, bits(steering.scale), optional(steering.bias)[0], *optional(steering.by_token)
        return self._recorder.route(experts.steer, scores, *counts, *rule, *strided(tokens), *batch.places)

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
        count, width = len(residuals), out.shape[1]
        if weighing:
            shaping = weighing.scales, weighing.biases, weighing.rounds, bits(weighing.eps), bits(eps)
            terms = *strided(weighing.products), *shaping
            self._add(connections.weigh, count, *_matrix(residuals), *terms, *strided(weighing.mix))
        collapsed = self._recorder.room(count * width), width
        self._add(connections.collapse, count, *strided(residuals), *strided(mix), *collapsed, width)
        self._add(
            norm.normalise, len(out), *collapsed, *optional(rows), width, gain, bits(eps), *strided(out)
        )

    def expand(self, update: Tensor, mix: Tensor, residuals: Tensor) -> None:
        parts = *parted(update), count_parts(update), update.shape[-1]
        self._add(connections.expand, len(residuals), *strided(residuals), *strided(mix), *parts)

    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, residuals: Tensor) -> None:
        recalled = *strided(keys_and_value), weights, residuals.shape[1] // RESIDUALS
        self._add(connections.recall, len(residuals), *strided(residuals), *recalled, bits(eps))

    def turn(self, x: Tensor, width: int, rotary: Tensor, batch: Batch, rounding: Rounding) -> None:
        self._turn(x, width, rotary, batch, rounding=rounding)

    def _turn(
        self,
        x: Tensor,
        width: int,
        rotary: Tensor,
        batch: Batch,
        ratio: int = 1,
        direction: int = 1,
        rounding: Rounding = Rounding.NONE,
    ) -> None:
        angles = *strided(rotary), batch.positions, ratio, direction
        self._add(latents.turn, len(x), *_matrix(x), width, *angles, rounding)

    def store(
        self,
        x: Tensor,
        shelf: Shelf,
        batch: Batch,
        rotary: Tensor | None = None,
        rounding: Rounding = Rounding.NONE,
    ) -> None:
        if rotary is not None:
            self._turn(x, shelf.width, rotary, batch, shelf.ratio, rounding=rounding)
        self._add(latents.shelve, len(x), *batch.places, *shelf.pages, shelf.ratio, *_matrix(x))

    def pool(self, pending: Shelf, bias: Tensor | None, ratio: int, batch: Batch, out: Tensor) -> None:
        pooling = ratio, pending.width // (2 * out.shape[1]), *optional(bias)
        self._add(latents.pool, len(out), *batch.places, *pending.pages, *pooling, *_matrix(out))

    def score(
        self, queries: Tensor, weights: Tensor, keys: Shelf, among: Picks | None, batch: Batch, out: Tensor
    ) -> None:
        shares = self._recorder.team.size
        scored = *batch.places, *keys.pages, keys.ratio, *_picks(among)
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
        rotary: Tensor,
        sinks: Tensor,
        recent: Shelf,
        window: int,
        entries: Shelf | None,
        picks: Picks | None,
        batch: Batch,
    ) -> None:
        older = (*strided(entries.rows), entries.table, entries.ratio) if entries else (0, 0, 0, 0)
        seen = *batch.places, *recent.pages, window, *older, *_picks(picks)[:3]
        heads = *strided(queries), len(sinks), recent.width, sinks
        self._turn(queries, recent.width, rotary, batch)
        self._add(latents.attend, len(queries) * len(sinks), *seen, *heads)
        self._turn(queries, recent.width, rotary, batch, direction=-1)


def _matrix(matrix: Tensor) -> _Arguments:
    return *strided(matrix), matrix.shape[1]


def _picks(picks: Picks | None) -> _Arguments:
    return (*_matrix(picks.indexes), picks.block) if picks else (0, 0, 0, 1)
