"""The tasks that are timed at start-up, to fit the cost model before the first request."""

import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tf_actor.actors.scheduler.cost import CostModel, Costs, Work, encoding_work, work_of
from tf_actor.protocol.families.spec import Vision
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Discard, Encoding, Open, PageRun, Rows, SlotCommand, Task
from tf_actor.protocol.pages import CACHED_WINDOW_SPACING, pack_tokens, pages_for, window_pool_pages
from tf_actor.protocol.settings import SchedulerSettings

_DEPTH = 4096
_STREAMS = 8
_REPEATS = 3


@dataclass(frozen=True)
class Machine:
    """What the scheduler knows of the workers."""

    layers: int
    cache_groups: int
    pages: int
    context: int
    window: int = 0
    """If set, that of every cache group but the first."""
    vision: Vision | None = None
    vocabulary: int = 1
    window_spacing: int = CACHED_WINDOW_SPACING
    has_engram: bool = False
    depth_shares: tuple[float, ...] = ()
    """As in `ModelSpec`."""

    def deep_layers(self, end: int) -> float:
        """What the first so many layers count for in a slice's terms that grow with the context."""
        return sum(self.depth_shares[:end]) if self.depth_shares else end

    def pool_pages(self, settings: SchedulerSettings) -> list[int]:
        """For each cache group."""
        rows = settings.parked_rows + settings.max_num_batched_tokens
        others = (
            window_pool_pages(self.pages, self.window, settings.parallel, rows, self.window_spacing)
            if self.window
            else self.pages
        )
        return [self.pages, *[others] * (self.cache_groups - 1)]


@dataclass(frozen=True)
class _Probe:
    is_round: bool
    layers: int
    groups: list[Rows]


class Calibration:
    def __init__(self, machine: Machine, settings: SchedulerSettings) -> None:
        self._machine, self._pool_pages = machine, machine.pool_pages(settings)
        self._depth = min(_DEPTH, machine.context - 1)
        self._streams = min(_STREAMS, settings.parallel)
        self._drafts = min(_STREAMS, settings.draft_rows)
        self._probes = [*self._rounds(), *self._slices(settings.max_num_batched_tokens)]
        self._encodings = _encoding_probes(machine.vision) if machine.vision else []

    def _rounds(self) -> Iterator[_Probe]:
        last, several = self._depth - 1, self._streams
        for streams, position in ((1, 0), (1, last), (several, 0), (several, last // 4)):
            yield _Probe(
                True, self._machine.layers, [Rows(slot, position, 1, True) for slot in range(streams)]
            )
        # One stream's drafts cost less than as many streams, which each have their own keys to read.
        if draft := (0,) * min(self._drafts, last // 2):
            yield _Probe(True, self._machine.layers, [Rows.of_round(0, last // 4, draft)])

    def _slices(self, max_rows: int) -> Iterator[_Probe]:
        every = self._machine.layers
        # Rows, whether they lie deep in the context, and layers. The last two give `efficient_rows`.
        shapes = [
            (2, 0, every),
            (1, 0, 1),
            (1, 0, 4),
            (16, 0, 4),
            (4, 1, 4),
            (128, 1, 2),
            (128, 0, 2),
            (512, 0, 2),
        ]
        for wanted, deep, layers in shapes:
            rows = min(wanted, max_rows, self._depth)
            while deep and layers < every and not self._machine.deep_layers(layers):
                layers += 1
            yield _Probe(False, min(layers, every), [Rows(0, deep * (self._depth - rows), rows, True)])

    @property
    def task_count(self) -> int:
        return _REPEATS * (len(self._probes) + len(self._encodings))

    def commands(self) -> Iterator[SlotCommand]:
        """The probes share their pages: what they compute is never read."""
        pages = [[index % size for index in range(pages_for(self._depth))] for size in self._pool_pages]
        for slot in range(self._streams):
            # Like rows would all go to the same few experts.
            tokens = random.Random(slot).choices(range(self._machine.vocabulary), k=self._depth)
            yield Open(slot, pack_tokens(tokens), self._depth, Sampling())
        tables = [
            PageRun(slot, group, 0, run) for slot in range(self._streams) for group, run in enumerate(pages)
        ]
        for index, probe in enumerate(self._probes * _REPEATS):
            yield Task(index, 0, probe.layers, probe.groups, tables if index == 0 else [])
            if probe.layers < self._machine.layers:
                yield Discard(0)
        for index, encoding in enumerate(self._encodings * _REPEATS, _REPEATS * len(self._probes)):
            yield Task(index, 0, 0, [Rows(0, 0, 0, False)], encoding=encoding)

    def fit(self, seconds: Mapping[int, float]) -> Costs:
        """`seconds` is by task id. Each probe's best time counts, as the rest of the server is starting too."""
        timings: dict[bool, list[tuple[Work, float]]] = {True: [], False: []}
        for index, probe in enumerate(self._probes):
            best = min(
                seconds[task] for task in range(index, _REPEATS * len(self._probes), len(self._probes))
            )
            deep = None if probe.is_round else self._machine.deep_layers(probe.layers)
            work = work_of(
                probe.groups, probe.layers, finishing=probe.layers == self._machine.layers, deep_layers=deep
            )
            timings[probe.is_round].append((work, best))
        *_, (small, small_seconds), (large, large_seconds) = timings[False]
        efficient_rows = _efficient_rows(
            (small.row_layers / small.layers, small_seconds / small.layers),
            (large.row_layers / large.layers, large_seconds / large.layers),
        )
        rounds, slices = CostModel.fit(timings[True]), CostModel.fit(timings[False])
        return Costs(rounds, slices, efficient_rows, self._fit_encodings(seconds))

    def _fit_encodings(self, seconds: Mapping[int, float]) -> CostModel | None:
        if (vision := self._machine.vision) is None:
            return None
        timings = []
        for index, probe in enumerate(self._encodings, _REPEATS * len(self._probes)):
            best = min(seconds[task] for task in range(index, self.task_count, len(self._encodings)))
            timings.append((encoding_work(vision, probe.first_step, probe.end_step), best))
        return CostModel.fit(timings)


def _encoding_probes(vision: Vision) -> list[Encoding]:
    """Short and long runs in the first stage and the second, and one across both."""
    side, half = vision.side, -(-vision.side // 2)
    spans = [(0, 1), (0, side), (side, side + 1), (side, side + half), (side - 1, side + 1)]
    return [Encoding(0, first, end, b"" if first else bytes(vision.tile_bytes)) for first, end in spans]


def _efficient_rows(small: tuple[float, float], large: tuple[float, float]) -> int:
    """From a layer's rows and seconds at two sizes: the rows at which a tenth of its time is fixed."""
    (small_rows, small_seconds), (large_rows, large_seconds) = small, large
    if large_rows == small_rows or large_seconds <= small_seconds:
        return sys.maxsize
    per_row = (large_seconds - small_seconds) / (large_rows - small_rows)
    return max(1, round(9 * (small_seconds / per_row - small_rows)))
