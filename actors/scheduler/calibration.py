"""The tasks that are timed at start-up, to fit the cost model before the first request."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from tf_actor.actors.scheduler.cost import WEIGHT_TERMS, Amounts, CostModel, Costs, Work
from tf_actor.actors.scheduler.drafts.seats import drafting_work
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.protocol.families.drafting import MOST_BLOCK_ROWS
from tf_actor.protocol.families.state import Recurrent
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_coordinator import TaskDone
from tf_actor.protocol.messages.to_worker import (
    NO_GUESS,
    Discard,
    Encode,
    Open,
    PageRun,
    Reading,
    Round,
    Rows,
    Slice,
    SlotCommand,
    Task,
)
from tf_actor.protocol.pages import pack_tokens, pages_for
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.protocol.steps import BANDS, LAYER_STEPS

_DEPTH = 4096
_STREAMS = 8
_REPEATS = 3
_RIDE_ROWS = 17
_GUESSES, _READ_ROWS = 4, 64

_Probe = tuple[Task, Sequence[float]]
"""A task, and the work that it stands for."""


class Calibration:
    def __init__(self, machine: Machine, settings: SchedulerSettings) -> None:
        self._machine, self._pool_pages = machine, machine.pool_pages(settings)
        self._depth = min(_DEPTH, machine.context - 1)
        self._streams = min(_STREAMS, settings.streams)
        self._drafts = min(_STREAMS, settings.draft_rows)
        self._probes = [*self._rounds(), *self._slices(settings.max_num_batched_tokens)] * _REPEATS
        self._probes += [*self._encoding_probes()] * _REPEATS
        self._first_drafting = len(self._probes)
        self._probes += [*self._drafting_probes()] * _REPEATS

    def _rounds(self) -> Iterator[_Probe]:
        last, several = self._depth - 1, self._streams
        shapes = (1, 0), (1, last), (several, 0), (several, last // 4)
        rounds = [[Rows.of_round(slot, position) for slot in range(streams)] for streams, position in shapes]
        # One stream's drafts cost less than as many streams, which each have their own keys to read.
        if draft := (0,) * min(self._drafts, last // 2):
            rounds.append([Rows.of_round(0, last // 4, draft)])
        return ((Round(0, groups), self._machine.round_work(groups)) for groups in rounds)

    def _slices(self, max_rows: int) -> Iterator[_Probe]:
        """The first two show what rides cost. The last two give `efficient_rows`."""
        every = len(self._machine.steps)
        riders = [Rows.of_round(1, 0)] if self._streams > 1 else []
        chunk = [Rows(0, 0, min(_RIDE_ROWS, max_rows - len(riders), self._depth), False)]
        work = self._machine.slice_work(chunk, range(every), Amounts.of(riders))
        yield Slice.over(0, range(every), riders + chunk, riders=len(riders)), work
        # Rows, whether they lie deep in the context, and steps.
        shapes = [
            (2, 0, every),
            (1, 0, BANDS),
            (1, 0, LAYER_STEPS),
            (1, 0, 4 * LAYER_STEPS),
            (16, 0, 4 * LAYER_STEPS),
            (4, 1, 4 * LAYER_STEPS),
            (128, 1, 2 * LAYER_STEPS),
            (512, 0, BANDS),
            (128, 0, 2 * LAYER_STEPS),
            (512, 0, 2 * LAYER_STEPS),
        ]
        for wanted, deep, end in shapes:
            rows = min(wanted, max_rows, self._depth)
            while deep and end < every and not self._machine.depth_before[end // LAYER_STEPS]:
                end += LAYER_STEPS
            groups, steps = [Rows(0, deep * (self._depth - rows), rows, True)], range(min(end, every))
            yield Slice.over(0, steps, groups), self._machine.slice_work(groups, steps)

    def _encoding_probes(self) -> Iterator[_Probe]:
        if vision := self._machine.vision:
            for tokens, first, end, pixels in vision.probes():
                task = Encode(0, Rows(0, 0, tokens, False), 0, first, end, pixels)
                yield task, vision.work(tokens, first, end)

    def _drafting_probes(self) -> Iterator[_Probe]:
        if not (seating := self._machine.drafter):
            return
        room = max(1, min(self._depth, seating.positions) - MOST_BLOCK_ROWS)
        longest = min(_GUESSES, seating.drafting.longest, self._drafts, self._machine.context - room)
        several = min(seating.seats, self._streams, self._drafts)
        # Streams, where their readings end, and the rows and guesses of each.
        shapes = [(1, 1, 1, 1), (1, 1, 1, longest), (1, room, 1, longest), (several, 1, 1, 1)]
        shapes += [(several, 1, 1, min(longest, self._drafts // several))]
        shapes += [(1, min(room, _READ_ROWS), _READ_ROWS, 0), (1, room // 4 + 1, _READ_ROWS, 0)]
        for streams, end, wanted, guesses in shapes:
            count = min(wanted, end, seating.rows)
            readings = [Reading(slot, slot, 0, end - count, count, guesses) for slot in range(streams)]
            groups = [Rows.of_round(slot, end - 1, (NO_GUESS,) * guesses) for slot in range(streams)]
            yield Round(0, groups, readings=readings), drafting_work(seating, readings)

    @property
    def task_count(self) -> int:
        return len(self._probes)

    def commands(self) -> Iterator[SlotCommand]:
        """The probes share their pages: what they compute is never read."""
        yield from map(self._opening, range(self._streams))
        tables = [
            PageRun(slot, group, 0, self._table(slot, group))
            for slot in range(self._streams)
            for group in range(len(self._pool_pages))
        ]
        for index, (task, _) in enumerate(self._probes):
            yield replace(task, id=index) if index else replace(task, new_pages=tables)
            if isinstance(task, Slice) and task.end_layer < self._machine.layers:
                yield Discard(0)
            # The workers would take the next probe's position for a verdict on a draft.
            yield from (self._opening(rows.slot) for rows in task.groups if rows.draft)

    def _opening(self, slot: int) -> Open:
        """Like rows would all go to the same few experts."""
        tokens = random.Random(slot).choices(range(self._machine.vocabulary), k=self._depth)
        return Open(slot, pack_tokens(tokens), self._depth, Sampling())

    def _table(self, slot: int, group: int) -> list[int]:
        """A recurrent state stays in one page, as it does between snapshots."""
        size, entries = self._pool_pages[group], range(pages_for(self._depth))
        is_recurrent = isinstance(self._machine.state_groups[group], Recurrent)
        return [(slot if is_recurrent else index) % size for index in entries]

    def fit(self, results: Mapping[int, TaskDone]) -> Costs:
        """The results are by task id."""
        ids, seconds = range(self._first_drafting), {id: each.seconds for id, each in results.items()}
        rounds, slices, encodings = (
            self._timings([id for id in ids if isinstance(self._probes[id][0], kind)], seconds)
            for kind in (Round, Slice, Encode)
        )
        drafting = self._timings(
            range(ids.stop, self.task_count), {id: each.drafting_seconds for id, each in results.items()}
        )
        efficient_rows = _efficient_rows(*(_per_layer(Work(*work), taken) for work, taken in slices[-2:]))
        encoding_cost = CostModel.fit(encodings) if encodings else None
        slice_cost = CostModel.fit(slices[1:])
        whole, part = (slice_cost.factor_to_match(work, taken, WEIGHT_TERMS) for work, taken in slices[:2])
        drafting_cost = CostModel.fit(drafting) if drafting else None
        return Costs(
            CostModel.fit(rounds), slice_cost, efficient_rows, encoding_cost, whole, part, drafting_cost
        )

    def _timings(
        self, ids: Sequence[int], seconds: Mapping[int, float]
    ) -> list[tuple[Sequence[float], float]]:
        """Each probe's best time counts, as the rest of the server is starting too."""
        count = len(ids) // _REPEATS
        return [(self._probes[ids[at]][1], min(seconds[id] for id in ids[at::count])) for at in range(count)]


def _per_layer(work: Work, seconds: float) -> tuple[float, float]:
    return work.mlp_rows / work.mlps, seconds / work.mlps


def _efficient_rows(small: tuple[float, float], large: tuple[float, float]) -> int:
    """Given a layer's rows and seconds at two sizes, return the rows at which a tenth of its time is fixed."""
    (small_rows, small_seconds), (large_rows, large_seconds) = small, large
    if large_rows == small_rows or large_seconds <= small_seconds:
        return sys.maxsize
    per_row = (large_seconds - small_seconds) / (large_rows - small_rows)
    return max(1, round(9 * (small_seconds / per_row - small_rows)))
