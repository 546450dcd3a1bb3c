"""Ways to take one prompt through a runner, which differ in everything that must not change a bit."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, pairwise, product, takewhile
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS, ModelSpec
from tf_actor.protocol.families.state import Recurrent
from tf_actor.protocol.messages.generation import MAX_TOP_LOGPROBS, Sampling, Tile
from tf_actor.protocol.messages.to_worker import Load, Open, PageRun, Round, Rows, Slice, Task
from tf_actor.protocol.pages import pack_tokens, pages_for
from tf_actor.protocol.steps import LAYER_STEPS
from tf_actor.workers.exactness.ways import Way
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.peers import Peers
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.images import encodings, tiles_for

WATCHED = 0
"""The slot whose prompt is compared. The others are its neighbours."""
_SLOTS = 8
_ORDINARY_TOKENS = 297  # those above may stand for an image


@dataclass(frozen=True)
class Scale:
    prompt: int
    chunks: tuple[int, ...]
    """Sizes that an uneven prefill takes in turn."""
    rounds: tuple[int, ...]
    """Their rows, of which about a quarter are the watched prompt's."""
    slices: tuple[int, ...]
    """Their steps, in turn."""


FULL = Scale(646, (7, 1, 33, 20, 97, 280), (1, 2, 3, 4, 8, 16, 20, 40), (1, 2, 5, 1, 11, 6, 19))
"""The prompt is longer than any window and than a segment of keys, and its rounds cross a page. Beside another
it makes a chunk of the largest kind."""
SHORT = Scale(19, (19,), (1, 3), (8, 10))
"""In Triton's interpreter every task costs seconds, so this has just room for a tile before its rounds."""


def load_message(
    folder: Path, context: int = 1024, slots: int = 4, max_rows: int = 1024, **others: Any
) -> Load:
    return Load(
        str(folder), read_model_spec(folder), context, slots, max_rows, 4 * max_rows, threads=2, **others
    )


def load_for(folder: Path, scale: Scale, **others: Any) -> Load:
    most_rows = 2 * scale.prompt
    return load_message(folder, scale.prompt + 1, _SLOTS, most_rows, draft_rows=max(scale.rounds), **others)


def start_runner(kernels: Kernels, load: Load, peers: Peers | None = None) -> Runner:
    """Every state group gets as many pages as the first, since nothing here frees one."""
    runner = Runner(kernels, load, peers=peers)
    runner.allocate_pools([load.slots * pages_for(load.context)] * len(load.spec.state_groups))
    return runner


def prompt_of(spec: ModelSpec, slot: int, length: int) -> list[int]:
    """A model that sees gets tiles near the start of the watched prompt."""
    tokens = random.Random(slot).choices(range(_ORDINARY_TOKENS), k=length)
    if spec.vision and slot == WATCHED:
        for tile in tiles_for(spec.vision, length):
            tokens[tile.position : tile.end] = [spec.vision.image_token] * tile.length
    return tokens


class Script:
    """Builds a `Way`. Each has its own order of pages, so none can pass on the keys that another stored."""

    def __init__(self, name: str, runner: Runner, scale: Scale, *, sliced: bool = False) -> None:
        self._name, self._runner, self._scale, self._sliced = name, runner, scale, sliced
        self._spec = spec = runner.load.spec
        self._prompts = [prompt_of(spec, slot, scale.prompt) for slot in range(_SLOTS)]
        self._done = [0] * _SLOTS
        self._slice_steps, self._slices = cycle(scale.slices), 0
        self._new_pages = list(self._page_runs())
        tiles = tiles_for(spec.vision, scale.prompt)
        self._commands: list[Open | Task] = [
            self._opening(slot, tiles if slot == WATCHED else ()) for slot in range(_SLOTS)
        ]
        if spec.vision:
            self._commands += encodings(spec.vision, WATCHED, tiles, sliced=sliced)

    def way(self, *, replayed: bool = False) -> Way:
        return Way(self._name, self._runner, self._commands, replayed)

    def prefill(self, chunks: Sequence[int], *, beside: bool = False, leaving: int = 0) -> Self:
        """With `beside`, as many rows of another prompt come first in each chunk."""
        end, sizes = self._scale.prompt - leaving, cycle(chunks)
        while rows := min(next(sizes), end - self._done[WATCHED]):
            neighbours = [Rows(1, self._advance(1, rows), rows, False)] if beside else []
            watched = Rows(WATCHED, self._advance(WATCHED, rows), rows, True, min(rows, MAX_SCORED_ROWS) - 1)
            self._add_chunk([*neighbours, watched])
        return self

    def decode(self, rounds: Sequence[int], chunks: Sequence[int]) -> Self:
        """The rounds take the end of the prompt. A stream gets several rows as a draft that is right."""
        self.prefill(chunks, leaving=sum(map(_watched_share, rounds)))
        for rows in rounds:
            shares = split(rows - _watched_share(rows), _SLOTS - 2)
            others = [self._round_rows(slot, len(share)) for slot, share in enumerate(shares, 2) if share]
            self._add(Round(0, [*others, self._round_rows(WATCHED, _watched_share(rows))]))
        return self

    def ride(self, chunks: Sequence[int]) -> Self:
        """The end of the prompt rides with another's chunk, a row in each of its slices."""
        spans = self._spans()
        self.prefill(chunks, leaving=len(spans))
        chunk = [Rows(1, 0, chunks[0], True)]
        for steps in spans:
            riders = [self._round_rows(3, 1), self._round_rows(WATCHED, 1)]
            self._add(Slice.over(0, steps, riders + chunk, riders=len(riders)))
        return self

    def ride_whole(self, rows: int, count: int) -> Self:
        """The end of the prompt comes in so many chunks, which each ride through all the layers."""
        self.prefill([MAX_SCORED_ROWS], leaving=rows * count)
        for index in range(count):
            riders = [self._round_rows(2 + slot, 1) for slot in range(1 + index % 2)]
            own = rows - index % 2  # One recording then serves rides with different blocks.
            watched = Rows(WATCHED, self._advance(WATCHED, own), own, True, own - 1)
            self._add(Slice(0, 0, self._spec.layers, [*riders, watched], riders=len(riders)))
        return self

    def _spans(self) -> list[range]:
        end = self._spec.layers * LAYER_STEPS
        cuts = takewhile(lambda step: step < end, accumulate(self._slice_steps)) if self._sliced else ()
        return [range(first, stop) for first, stop in pairwise([0, *cuts, end])]

    def _add_chunk(self, groups: list[Rows]) -> None:
        """Another stream rides with every other slice. Before the rest, its round overwrites the buffers."""
        for steps in self._spans():
            others = [self._round_rows(2, 1)] if self._sliced else []
            self._slices += 1
            if others and self._slices % 2 == 0:
                self._add(Round(0, [others.pop()]))
            self._add(Slice.over(0, steps, others + groups, riders=len(others)))

    def _add(self, task: Round | Slice) -> None:
        self._commands.append(replace(task, new_pages=self._new_pages))
        self._new_pages = []

    def _round_rows(self, slot: int, count: int) -> Rows:
        start = self._advance(slot, count)
        return Rows.of_round(slot, start, tuple(self._prompts[slot][start + 1 : start + count]))

    def _advance(self, slot: int, count: int) -> int:
        self._done[slot] += count
        return self._done[slot] - count

    def _opening(self, slot: int, tiles: Sequence[Tile]) -> Open:
        prompt, sampling = self._prompts[slot], Sampling(seed=slot, top_logprobs=MAX_TOP_LOGPROBS)
        return Open(slot, pack_tokens(prompt), len(prompt), sampling, tuple(tile.grid for tile in tiles))

    def _page_runs(self) -> Iterator[PageRun]:
        pages = list(range(_SLOTS * pages_for(self._runner.load.context)))
        random.Random(self._name).shuffle(pages)
        for (index, group), slot in product(enumerate(self._spec.state_groups), range(_SLOTS)):
            own = pages[slot::_SLOTS]
            yield PageRun(slot, index, 0, _with_few_snapshots(own) if isinstance(group, Recurrent) else own)


def _with_few_snapshots(pages: list[int]) -> list[int]:
    """At about half of the boundaries, recurrent state stays in its page."""
    entries = pages[:1]
    for page in pages[1:]:
        entries.append(entries[-1] if page % 2 else page)
    return entries


def _watched_share(rows: int) -> int:
    return 1 + rows // 4
