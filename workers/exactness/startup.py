"""The check at every start: the same rows as a prefill and as decode rounds, replayed and not, on the real model."""

import random
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import not_

from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.families.state import Recurrent
from tf_actor.protocol.messages.generation import MAX_TOP_LOGPROBS, Sampling
from tf_actor.protocol.messages.to_worker import Open, PageRun, Round, Rows, Slice, Task
from tf_actor.protocol.pages import PAGE_TOKENS, pack_tokens, pages_for
from tf_actor.protocol.steps import LAYER_STEPS
from tf_actor.workers.exactness.comparing import difference
from tf_actor.workers.exactness.ways import Way
from tf_actor.workers.runner import Runner

_MOST_ROWS = 320  # enough for a GPU to take large tiles, and few enough for a large model to be quick
_FEWEST_ROWS = 40  # past a page and a block of rows, and all that a CPU has time for
_ODD_ROUND = 3  # which a GPU pads
_SHORT_PROMPT = 3
_TRACED_ROWS = 4  # the copies must fit in what the KV cache has left


def check_at_start(runner: Runner, pages: int) -> str | None:
    """Refuse a runner that is not exact. If the operator allows that, return the warning instead."""
    problem = _Check(runner, pages).first_problem()
    if problem is None:
        return None
    if not runner.load.allow_inexact:
        raise OperatorError(
            f"This device is not exact, so tokens would depend on other requests. {problem} "
            "`tf-actor selftest` gives a full report, and --allow-inexact serves anyway."
        )
    runner.warm_up()  # tracing cost it its recordings
    return f"This device is not exact, so tokens may depend on other requests. {problem}"


class _Check:
    """One chunk runs a few prompts whole. Every other way runs their last rows again, over the same pages."""

    def __init__(self, runner: Runner, pages: int) -> None:
        load, kernels = runner.load, runner.kernels
        self._runner, self._pools = runner, load.pool_pages(pages)
        chunks = kernels.warm_up_chunks(min(load.max_rows, _MOST_ROWS))
        wanted = min(load.max_rows, max([_FEWEST_ROWS, *chunks]))
        self._is_recurrent = [isinstance(group, Recurrent) for group in load.spec.state_groups]
        room = min(compress(self._pools, map(not_, self._is_recurrent)))
        self._lengths = _prompt_lengths(wanted, load.slots, load.context, room)
        self._rows = sum(self._lengths)
        self._smaller_chunks = [rows for rows in chunks if rows < self._rows]
        most = min(self._rows, load.round_rows, MAX_SCORED_ROWS)
        self._rounds = sorted({*kernels.warm_up_rounds(most), min(_ODD_ROUND, most)}, reverse=True)
        chance = random.Random(0)
        self._prompts = [chance.choices(range(load.spec.vocab_size), k=length) for length in self._lengths]

    def first_problem(self) -> str | None:
        opens = [
            Open(slot, pack_tokens(prompt), len(prompt), Sampling(seed=slot, top_logprobs=MAX_TOP_LOGPROBS))
            for slot, prompt in enumerate(self._prompts)
        ]
        runs = list(self._page_runs())
        prefill = Way(
            f"a prefill of {self._rows} rows", self._runner, [*opens, self._chunk(self._rows, runs)]
        )
        outputs = prefill.run()
        problems = (difference(prefill, outputs, way, _TRACED_ROWS) for way in self._other_ways())
        problem = next(filter(None, problems), None)
        for request in opens:
            self._runner.open(request)  # which ends what was being read for the slot
        self._runner.map_pages(
            [replace(run, pages=[self._pools[run.group]] * len(run.pages)) for run in runs]
        )
        return problem

    def _other_ways(self) -> Iterator[Way]:
        """Neighbours differ in size, so a way that did nothing could not pass on what the last one left."""
        runner = self._runner
        for rows in self._smaller_chunks:
            yield self._way(f"a prefill of {rows} rows", [self._chunk(rows)])
        if len(self._lengths) > 1:
            yield self._way("a decode round that rides with a prefill", self._ride())
        for rows in dict.fromkeys([self._rounds[0], self._rounds[-1]]):
            yield self._way(f"a decode round of {rows}", [self._round(rows)])
        for rows in self._rounds if runner.replays else ():
            if runner.round_rows(rows) not in runner.rehearsed_rounds():
                runner.rehearse_round(rows)  # the first run only records
            yield self._way(f"a replayed decode round of {rows}", [self._round(rows)], replayed=True)

    def _way(self, name: str, tasks: Sequence[Task], *, replayed: bool = False) -> Way:
        return Way(
            name, self._runner, [each for task in tasks for each in self._from_the_start(task)], replayed
        )

    def _from_the_start(self, task: Task) -> Iterator[Task]:
        """Recurrent state cannot step back, so there the earlier rows run again first."""
        earlier = [Rows(rows.slot, 0, rows.start, False) for rows in task.groups if rows.start]
        if earlier and any(self._is_recurrent):
            yield Slice(0, 0, self._runner.load.spec.layers, earlier)
        yield task

    def _page_runs(self) -> Iterator[PageRun]:
        first = 0
        for slot, count in enumerate(map(pages_for, self._lengths)):
            for group, is_recurrent in enumerate(self._is_recurrent):
                yield PageRun(
                    slot, group, 0, [slot] * count if is_recurrent else list(range(first, first + count))
                )
            first += count

    def _chunk(self, rows: int, runs: Sequence[PageRun] = ()) -> Task:
        outputs = self._shares(min(rows, self._rounds[0]))
        groups = [
            Rows(slot, self._lengths[slot] - count, count, slot in outputs, outputs.get(slot, 1) - 1)
            for slot, count in self._shares(rows).items()
        ]
        return Slice(0, 0, self._runner.load.spec.layers, groups, list(runs))

    def _ride(self) -> list[Task]:
        """The last prompt's last row rides with the other prompts, whose chunk stops inside its first attention."""
        *chunk, last = self._chunk(self._rows).groups
        rider, end = Rows.of_round(last.slot, last.count - 1), self._runner.load.spec.layers * LAYER_STEPS
        return [Slice.over(0, steps, [rider, *chunk], riders=1) for steps in (range(1), range(1, end))]

    def _round(self, rows: int) -> Task:
        """A stream gets several rows as a draft that is right."""
        starts = {slot: self._lengths[slot] - count for slot, count in self._shares(rows).items()}
        groups = [
            Rows.of_round(slot, at, tuple(self._prompts[slot][at + 1 :])) for slot, at in starts.items()
        ]
        return Round(0, groups)

    def _shares(self, rows: int) -> dict[int, int]:
        """Share so many rows among the ends of the slots' prompts. Fewer rows are always a part of more."""
        turns = sorted((turn, slot) for slot, length in enumerate(self._lengths) for turn in range(length))
        return {slot: turn + 1 for turn, slot in turns[:rows]}


def _prompt_lengths(rows: int, slots: int, context: int, pages: int) -> list[int]:
    """Choose a long prompt and a short one, or as many as it takes for so many rows, as far as there is room."""
    lengths: list[int] = []
    kept = _SHORT_PROMPT if slots > 1 and rows > 2 * _SHORT_PROMPT else 0
    while rows and pages and len(lengths) < slots:
        lengths.append(min(rows - kept, context, pages * PAGE_TOKENS))
        rows, pages, kept = rows - lengths[-1], pages - pages_for(lengths[-1]), 0
    return lengths
