"""Taking a task's rows through the model: all its layers for a round, and some steps for a chunk."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from tf_actor.protocol.families.state import Recurrent
from tf_actor.protocol.messages.to_worker import Load, Rows, Slice
from tf_actor.protocol.steps import LAYER_STEPS, Stretch, stretches
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, Model
from tf_actor.workers.models.tiles import Tiles
from tf_actor.workers.parking import Parking
from tf_actor.workers.runs import Runs

Meanwhile = Callable[[], None] | None


class Passes:
    def __init__(
        self, kernels: Kernels, load: Load, model: Model, tokens: Tensor, tiles: Tiles | None
    ) -> None:
        """`tokens` holds each slot's."""
        self._kernels, self._model, self._tokens, self._tiles = kernels, model, tokens, tiles
        self._halves, self._steps = range(2 * load.spec.layers), range(load.spec.layers * LAYER_STEPS)
        is_recurrent = any(isinstance(group, Recurrent) for group in load.spec.state_groups)
        self.runs = Runs(kernels, load.max_rows) if is_recurrent else None
        self.batches, self.parking = BatchBuffers(kernels, load.max_rows, self.runs), Parking(model.carried())
        self.taps: dict[int, Callable[[Batch], None]] = {}
        """A drafter's head reads the output of these layers."""
        self.caches: list[PagedCache] = []
        self.replays = not load.enforce_eager
        self._most_replayed_rows = min(kernels.most_replayed_ride_rows, load.max_rows)

    def run_round(self, groups: list[Rows], padding: Sequence[Rows], meanwhile: Meanwhile) -> Batch:
        batch = self.batches.describe_round(groups, padding)
        self.run_halves(groups, self._halves, batch, meanwhile)
        return batch

    def run_slice(self, task: Slice, meanwhile: Meanwhile) -> Batch | None:
        """Return the batch that passed the last layer, if any did."""
        is_small = sum(rows.count for rows in task.groups) <= self._most_replayed_rows
        is_small_ride = task.riders and task.steps == self._steps and is_small
        # A recording copies no tile's tokens.
        if not (self.replays and is_small_ride) or (self._tiles and self._tiles.are_among(task.chunk)):
            return self._run_stretches(task, meanwhile)
        batch = self.batches.describe_like_a_round(task.groups)
        self.run_halves(task.groups, self._halves, batch, meanwhile)
        return batch

    def record_rides(self, padding: Rows) -> None:
        """A ride fills the bound, so it has no time to be recorded when it first runs."""
        for rows in range(2, self._most_replayed_rows + 1) if self.replays else ():
            batch = self.batches.describe_round([padding] * rows)
            for stage in self._stages(self._halves):
                self._kernels.record(partial(self._forward, [], stage, batch, None), (self, stage, rows))

    def _run_stretches(self, task: Slice, meanwhile: Meanwhile) -> Batch | None:
        """Riders keep the first rows of the buffers throughout, and run alone before and after the chunk's steps."""
        riders, chunk, parts = task.groups[: task.riders], task.chunk, list(stretches(task.steps))

        def run(groups: list[Rows], halves: range) -> Batch | None:
            if not (groups and halves):
                return None
            batch = self.batches.describe(groups, halves.stop == self._halves.stop, len(riders))
            self.run_halves(groups, halves, batch, meanwhile)
            return batch

        run(riders, range(parts[0].halves.start))
        for halves, bands in parts:
            if halves.start > 0:
                self.parking.unpark(chunk, bands, len(riders))
            batch = run(riders + [part for rows in chunk if (part := rows.in_bands(bands)).count], halves)
            if halves.stop == self._halves.stop:
                for rows in chunk:
                    self.parking.release(rows.slot)
                return batch
            self.parking.park(chunk, bands, len(riders))
        return run(riders, range(parts[-1].halves.stop, self._halves.stop))

    def run_halves(self, groups: list[Rows], halves: range, batch: Batch, meanwhile: Meanwhile) -> None:
        """Only a batch that serves any positions, as a round's does, can be replayed."""
        inputs, stages, is_round = self._model.inputs, self._stages(halves), batch.reach is None
        for stage in stages:
            if stage.start % 2 == 0 and stage.start // 2 in inputs.layers:
                inputs.upload(stage.start // 2, groups)
            forward = partial(self._forward, groups, stage, batch, None if is_round else meanwhile)
            # Another runner may share the kernels, so `self` is part of a recording's key.
            self._kernels.run(forward, (self, stage, batch.rows) if self.replays and is_round else None)
            if len(stages) > 1 and meanwhile:
                meanwhile()

    def _stages(self, halves: range) -> list[range]:
        """One starts at each layer that has inputs on the host, so a GPU works on while the host reads them."""
        cuts = [2 * layer for layer in sorted(self._model.inputs.layers) if 2 * layer in halves[1:]]
        return [range(first, end) for first, end in pairwise([halves.start, *cuts, halves.stop])]

    def _forward(self, groups: Sequence[Rows], stage: range, batch: Batch, meanwhile: Meanwhile) -> None:
        attending, mlps = Stretch(stage).attention_layers, Stretch(stage).mlp_layers
        if 0 in attending:
            self._model.embed(self._tokens, batch)
            self._embed_tiles(groups)
        for layer in range(mlps.start, attending.stop):
            halves = Halves.ATTENTION if layer in attending else Halves(0)
            self._model.run_layer(layer, self.caches, batch, halves | Halves.MLP if layer in mlps else halves)
            if layer in mlps and layer in self.taps:
                self.taps[layer](batch)
            if meanwhile:
                meanwhile()

    def _embed_tiles(self, groups: Sequence[Rows]) -> None:
        """Rows that are recorded belong to no tile, so this adds nothing to a recording."""
        if self._tiles:
            hidden, *_ = self._model.carried()
            for group, rows in zip(groups, _row_ranges(groups), strict=True):
                self._tiles.embed(group, hidden[rows])


def _row_ranges(groups: Sequence[Rows]) -> Iterator[slice]:
    first = 0
    for group in groups:
        yield slice(first, first + group.count)
        first += group.count
