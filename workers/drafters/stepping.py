"""A drafter that guesses one token in each pass: a smaller model, or a head for multi-token prediction."""

from collections.abc import Sequence

from msgspec.structs import replace

from tf_actor.protocol.families.state import Recurrent, keeps_snapshots
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Load, Open, Reading
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.drafters.base import Drafter, describe
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.models.base import Halves
from tf_actor.workers.models.heads import Stepper
from tf_actor.workers.runs import Runs
from tf_actor.workers.sampler import Sampler


class SteppingDrafter(Drafter):
    def __init__(self, kernels: Kernels, load: Load, sampler: Sampler, network: Stepper) -> None:
        super().__init__(kernels, load, sampler, network.make_pages)
        self._network, groups = network, load.spec.state_groups
        runs = Runs(kernels, load.max_rows) if keeps_snapshots(groups) else None
        self._in_seats = BatchBuffers(kernels, load.max_rows, runs)
        self._states = [
            (cache.pages, cache.pages.clone())
            for cache, group in zip(self._caches, groups, strict=True)
            if isinstance(group, Recurrent)
        ]
        """A recurrent state cannot take a guess back, so it is set aside while the guesses are read."""
        for seat in range(load.slots + 1):
            network.inputs.open(Open(seat, b"", 0, Sampling()))

    def run(self, readings: Sequence[Reading]) -> None:
        self._step(readings)
        going_on = [each for each in readings if each.guesses > 1]
        states = [(pages[each.seat], aside[each.seat]) for pages, aside in self._states for each in going_on]
        for state, aside in states:
            aside.copy_(state)
        while going_on:
            steps = [replace(each, start=each.end, count=1, guesses=each.guesses - 1) for each in going_on]
            self._step(steps)
            going_on = [each for each in steps if each.guesses > 1]
        for state, aside in states:
            state.copy_(aside)

    def _step(self, readings: Sequence[Reading]) -> None:
        network, (readings, is_replayed) = self._network, self._padded(readings)
        seated = [each.in_seat for each in readings]
        in_seats = describe(self._in_seats, seated, is_replayed)
        in_slots = describe(self._in_slots, [each.in_slot for each in readings], is_replayed)
        for layer in network.inputs.layers:
            network.inputs.upload(layer, seated)

        def forward() -> None:
            network.embed(self._tokens, in_slots)
            for layer in range(self._load.spec.layers):
                network.run_layer(layer, self._caches, in_seats, Halves.ATTENTION | Halves.MLP)

        self._kernels.run(forward, self._key("layers", in_slots.rows, is_replayed))
        if len(in_slots.sampled_rows):
            self._kernels.run(lambda: self._draw(network.logits(in_slots), in_slots))

    def _rehearse(self, rows: int) -> None:
        guessing = min(rows, self._load.slots)
        self._step([replace(self._padding, guesses=int(row < guessing)) for row in range(rows)])
        self._step([replace(self._padding, count=min(rows, self._padding_room), guesses=1)])
