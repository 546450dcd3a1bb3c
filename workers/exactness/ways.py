"""A way of running some rows, for its outputs or for its trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_worker import Encode, Open, Round, Rows, Slice, Task
from tf_actor.workers.exactness.intercepting import wrapping
from tf_actor.workers.exactness.tracing import Trace, Tracer, Watch
from tf_actor.workers.runner import Runner

Outputs = dict[tuple[int, int], SampledToken]
"""The keys are a slot and a position."""


@dataclass(frozen=True)
class Way:
    """Its rows are given tokens, not drawn ones, so that a difference in one row changes no later input."""

    name: str
    runner: Runner
    commands: Sequence[Open | Task]
    replayed: bool = False

    def run(self) -> Outputs:
        outputs: Outputs = {}
        for task in self.tasks():
            for rows, drawn in zip(task.groups, self.runner.run(task).tokens, strict=False):
                first = rows.start + rows.count - rows.outputs
                outputs |= {(rows.slot, position): each for position, each in enumerate(drawn, first)}
        return outputs

    def tasks(self) -> Iterator[Task]:
        """The runner is ready for each as it is yielded."""
        replays, self.runner.replays = self.runner.replays, self.replayed
        try:
            for command in self.commands:
                if isinstance(command, Open):
                    self.runner.open(command)
                else:
                    yield command
        finally:
            self.runner.replays = replays

    def trace(self, slot: int, positions: range) -> Trace:
        """This costs the runner its recordings."""
        tracer = Tracer(self.runner)
        for task in self.tasks():
            with ExitStack() as stack:
                if watch := _watch(self.runner, task, task.groups, slot, positions):
                    stack.enter_context(self._watching(tracer, task, watch))
                if watch and isinstance(task, Slice):
                    watch_of = partial(_watch, self.runner, task, slot=slot, positions=positions)
                    follow = partial(_follow, tracer, watch_of)
                    stack.enter_context(wrapping(self.runner.passes, "run_halves", follow))
                self.runner.run(task)
        return tracer.trace

    @contextmanager
    def _watching(self, tracer: Tracer, task: Task, watch: Watch) -> Iterator[None]:
        self.runner.kernels.forget_replays()
        with tracer.watching(watch):
            if self.replayed and isinstance(task, Round):
                tracer.is_muted = True
                self.runner.rehearse_round(watch.task_rows)
                tracer.is_muted = False
            yield
        self.runner.kernels.forget_replays()


def _follow(
    tracer: Tracer,
    watch_of: Callable[[list[Rows]], Watch | None],
    run_halves: Callable[..., None],
    groups: list[Rows],
    *others: object,
) -> None:
    """Each stretch of a slice has rows of its own in the buffers, and the watched ones may not be among them."""
    tracer.watch = watch_of(groups) or Watch("the embedding", sum(rows.count for rows in groups), 0, range(0))
    run_halves(groups, *others)


def _watch(runner: Runner, task: Task, groups: list[Rows], slot: int, positions: range) -> Watch | None:
    if isinstance(task, Encode) and (vision := runner.load.spec.vision):
        patches = vision.patches_in(task.rows.count)
        return Watch("the image encoder", patches, 0, range(patches))
    total, row, output = sum(rows.count for rows in groups), 0, 0
    for rows in groups:
        end = rows.start + rows.count
        first, stop = max(rows.start, positions.start), min(end, positions.stop)
        row, output = row + rows.count, output + rows.outputs
        if rows.slot == slot and first < stop:
            return Watch(
                "the embedding",
                runner.round_rows(total) if isinstance(task, Round) else total,
                first,
                range(row - (end - first), row - (end - stop)),
                range(output - min(rows.outputs, end - first), output - (end - stop)),
            )
    return None
