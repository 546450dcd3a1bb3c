"""Drives a runner by hand, as the scheduler would."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_actor.protocol.messages.generation import Grid, SampledToken, Sampling
from tf_actor.protocol.messages.to_worker import Open, PageRun, Round, Rows, Slice
from tf_actor.protocol.pages import pack_tokens, pages_for
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.selftest.scripts import load_message, start_runner

GREEDY = Sampling(temperature=0, top_logprobs=20)


class Driver:
    def __init__(self, kernels: Kernels, folder: Path, **room: Any) -> None:
        self.load = load = load_message(folder, **room)
        self.runner = start_runner(kernels, load)
        self.runner.warm_up()
        self._pages = list(range(load.slots * pages_for(load.context)))
        random.Random(0).shuffle(self._pages)
        self._new_pages: list[PageRun] = []

    def open(
        self,
        slot: int,
        prompt: Sequence[int],
        sampling: Sampling = GREEDY,
        generated: Sequence[int] = (),
        grids: tuple[Grid, ...] = (),
    ) -> None:
        self.runner.open(Open(slot, pack_tokens([*prompt, *generated]), len(prompt), sampling, grids))
        pages = self._pages[slot :: self.load.slots]
        for group in range(len(self.load.spec.state_groups)):
            self._new_pages += [PageRun(slot, group, 0, pages[:1]), PageRun(slot, group, 1, pages[1:])]

    def run(
        self, groups: list[Rows], first_layer: int = 0, end_layer: int | None = None
    ) -> dict[int, SampledToken]:
        """The tokens drawn, by slot."""
        drawn = self.run_for_all(groups, first_layer, end_layer)
        return {slot: tokens[-1] for slot, tokens in drawn.items() if tokens}

    def run_for_all(
        self, groups: list[Rows], first_layer: int = 0, end_layer: int | None = None
    ) -> dict[int, tuple[SampledToken, ...]]:
        """Rows that each decode go as a round, unless some layers are named."""
        task = Slice(0, first_layer, end_layer or self.load.spec.layers, groups, self._new_pages)
        is_whole = task.end_layer - first_layer == self.load.spec.layers
        if is_whole and all(rows.sample and rows.count == 1 + len(rows.draft) for rows in groups):
            task = Round(0, groups, self._new_pages)
        self._new_pages = []
        return {group.slot: drawn for group, drawn in zip(groups, self.runner.run(task).tokens, strict=False)}

    def run_steps(self, riders: list[Rows], chunk: list[Rows], steps: range) -> dict[int, SampledToken]:
        task = Slice.over(0, steps, riders + chunk, new_pages=self._new_pages, riders=len(riders))
        self._new_pages = []
        drawn = zip(task.groups, self.runner.run(task).tokens, strict=False)
        return {rows.slot: tokens[-1] for rows, tokens in drawn if tokens}

    def prefill(self, slot: int, length: int, chunk: int | None = None) -> SampledToken:
        chunk = chunk or self.load.max_rows
        for start in range(0, length, chunk):
            drawn = self.run([Rows(slot, start, min(chunk, length - start), start + chunk >= length)])
        return drawn[slot]

    def decode(self, slot: int, position: int, count: int) -> list[SampledToken]:
        return [self.run([Rows(slot, at, 1, True)])[slot] for at in range(position, position + count)]

    def generate(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        *,
        slot: int = 0,
        chunk: int | None = None,
        generated: Sequence[int] = (),
    ) -> list[SampledToken]:
        self.open(slot, prompt, sampling, generated)
        length = len(prompt) + len(generated)
        return [self.prefill(slot, length, chunk), *self.decode(slot, length, count - 1)]
