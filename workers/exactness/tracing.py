"""Noting what each kernel writes to some rows.

The copies are made by `Kernels.call`, in their place among the kernels, so a replay makes them too. No
kernel is known by name: an output is a matrix that changes, and a row is found by where it lies in its buffer.
An argument of [parts, rows, width] counts as a matrix whose rows are the parts side by side.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tf_actor.workers.exactness.intercepting import (
    Arguments,
    intercepting,
    parts_of,
    shapes_of,
    unwrapped,
    wrapping,
)
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.interface import Batch, Routing, SamplerState, Weight
from tf_actor.workers.runner import Runner

_NOT_BY_ROW = (Weight, TrellisWeight, SamplerState, Batch, Routing)
_HEAD = "the head"


class Step(NamedTuple):
    """One kernel's work on one position. Any way of running that position takes the same steps."""

    position: int
    place: str
    kernel: str
    occurrence: int


class Change(NamedTuple):
    before: Tensor
    after: Tensor


@dataclass(frozen=True)
class Writes:
    shapes: str
    """These describe the whole call's matrices."""
    changes: dict[str, Change]
    """The keys are the names of arguments."""


Trace = dict[Step, Writes]
"""The steps are in the order that they ran."""


@dataclass(frozen=True)
class Watch:
    """Consecutive rows of a task. The last few of them may be among its outputs."""

    place: str
    """Where the task starts, unless that is a layer."""
    task_rows: int
    first_position: int
    rows: range
    outputs: range = range(0)


@dataclass
class _Call:
    place: str
    kernel: str
    shapes: str
    pieces: dict[str, tuple[range, Change]] = field(default_factory=dict)
    """Each argument has some of the task's rows, and their values."""


class Tracer:
    def __init__(self, runner: Runner) -> None:
        self.trace: Trace = {}
        self._runner, self._kernels = runner, runner.kernels
        self._occurrences: Counter[tuple[int, str, str]] = Counter()
        experts = runner.load.spec.experts
        self._pairs_per_row = 1 + (experts.chosen if experts else 0)
        self._recorded: dict[Hashable, list[_Call]] = {}
        self._namings: list[list[_Call]] = []
        self._routing: Routing | None = None
        self.is_muted = False
        """While it is, recordings are made with their copies, but nothing is noted."""

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Replays must have been recorded within this block, and forgotten after it."""
        self.watch, self._place = watch, watch.place
        with ExitStack() as stack:
            stack.enter_context(wrapping(self._kernels, "run", self._run))
            stack.enter_context(wrapping(self._runner.model, "run_layer", self._run_layer))
            stack.enter_context(wrapping(self._runner.model, "logits", self._logits))
            stack.enter_context(intercepting(self._kernels, self._intercept))
            yield

    def _run_layer(self, run_layer: Callable[..., None], index: int, *others: object) -> None:
        self._place, self._routing = f"layer {index}", None
        run_layer(index, *others)

    def _logits(self, logits: Callable[..., Tensor], *arguments: object) -> Tensor:
        self._place, self._routing = _HEAD, None
        return logits(*arguments)

    def _run(self, run: Callable[..., None], calls: Callable[[], None], key: Hashable | None = None) -> None:
        """A back end may name the kernels twice: once to run them, and once to record them."""

        def name_kernels() -> None:
            self._place = self.watch.place
            self._namings.append([])
            calls()

        run(name_kernels, key)
        namings, self._namings = self._namings, []
        if namings and key is not None:
            self._recorded[key] = namings[-1]
        if not self.is_muted:
            for call in namings[0] if namings else self._recorded[key]:
                self._note(call)

    def _intercept(self, kernel: str, arguments: Arguments, proceed: Callable[[Arguments], Any]) -> Any:
        kernel, given = unwrapped(kernel, arguments)
        matrices = _matrices(given)
        if not (matrices and self._namings):
            return proceed(arguments)
        call, before = _Call(self._place, kernel, shapes_of(given)), dict[str, Tensor]()
        self._namings[-1].append(call)
        most = self.watch.task_rows * self._pairs_per_row
        self._kernels.call(
            lambda: before.update({name: each[:most].clone() for name, each in matrices.items()})
        )
        result = proceed(arguments)
        if isinstance(result, Routing):
            self._routing = result
        band = _band(given, self.watch.task_rows)
        selections = {name: self._select(matrix, band) for name, matrix in matrices.items()}

        def copy() -> None:
            for name, (rows, take) in selections.items():
                earlier, now = take(before.pop(name)), take(matrices[name])
                call.pieces[name] = rows, Change(earlier.flatten(1), now.flatten(1))
            if isinstance(result, Routing):
                weights = _slice(self.watch.rows, 0)(result.weights)
                call.pieces["weights"] = self.watch.rows, Change(-weights, weights)

        self._kernels.call(copy)
        return result

    def _select(self, matrix: Tensor, band: range) -> tuple[range, Callable[[Tensor], Tensor]]:
        """Which watched rows it holds, and how to copy them."""
        watch, routing = self.watch, self._routing
        if routing and len(matrix) == routing.places.numel() != watch.task_rows:
            places = routing.places[watch.rows.start : watch.rows.stop]
            return watch.rows, lambda pairs: pairs[places.long().clamp(0, len(pairs) - 1)]
        if self._place == _HEAD and len(matrix) != watch.task_rows:
            return watch.rows[len(watch.rows) - len(watch.outputs) :], _slice(watch.outputs, 0)
        rows = range(
            max(watch.rows.start, band.start), min(watch.rows.stop, band.stop, band.start + len(matrix))
        )
        return rows, _slice(rows, band.start)

    def _note(self, call: _Call) -> None:
        by_row: dict[int, dict[str, Change]] = {}
        for name, (rows, change) in call.pieces.items():
            for row, before, after in zip(rows, *(each.cpu() for each in change), strict=False):
                by_row.setdefault(row, {})[name] = Change(before, after)
        for row, changes in sorted(by_row.items()):
            step = self.watch.first_position + row - self.watch.rows.start, call.place, call.kernel
            self.trace[Step(*step, self._occurrences[step])] = Writes(call.shapes, changes)
            self._occurrences[step] += 1


def _matrices(arguments: Arguments) -> dict[str, Tensor]:
    """Rows become the first axis. What has three dimensions inside an argument is a cache, and is left out."""
    return {
        name: part.movedim(-2, 0)
        for name, part in parts_of(arguments, _NOT_BY_ROW)
        if isinstance(part, Tensor) and part.numel() and part.dim() in ((2, 3) if name in arguments else (2,))
    }


def _band(arguments: Arguments, task_rows: int) -> range:
    """The task's rows that a call is about. Some calls get views that start in the middle of their buffers."""
    for value in arguments.values():
        if isinstance(value, Tensor) and value.dim() == 2 and value.stride(0):
            first = value.storage_offset() // value.stride(0)
            if 0 < first <= task_rows - len(value):
                return range(first, first + len(value))
        if isinstance(value, Batch):
            first = int(value.slots.storage_offset())
            return range(first, first + value.rows)
    return range(task_rows)


def _slice(rows: range, origin: int) -> Callable[[Tensor], Tensor]:
    return lambda matrix: matrix[rows.start - origin : rows.start - origin + len(rows)].clone()
