"""A device's kernels beside the CPU's, one call at a time.

After each call the CPU goes on from the device's result. So every kernel is judged on equal inputs: no error
is carried forward, and both choose their experts and entries from the same scores.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tf_actor.workers.exactness.comparing import other_bits
from tf_actor.workers.exactness.intercepting import Arguments, intercepting, parts_of, shapes_of, unwrapped
from tf_actor.workers.exactness.tracing import Change
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.deepseek import Rounding
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache, Routing, Weight
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.scripts import Scale, Script, start_runner

TOLERANCE = 1 / 16
"""This is a share of the largest value in the row. bfloat16 itself is good to 1/256."""
_WIDEST_STEP, _MOST_ON_AN_EDGE = 1 / 2, 0.05
_IN_OWN_LAYOUT = (Weight, TrellisWeight, PagedCache, Batch, Routing)


@dataclass
class Agreement:
    problem: str | None = None
    """Only the first is kept."""
    errors: dict[str, float] = field(default_factory=dict)
    """This is each kernel's largest, on the scale of `TOLERANCE`."""


@dataclass
class _Call:
    kernel: str
    shapes: str
    tensors: dict[str, Tensor]
    rounds: bool
    """Whether it rounds to a format of a few bits."""


class _Result(NamedTuple):
    values: Tensor
    rows_written: Tensor


_Observer = Callable[[_Call, dict[str, Change]], None]
"""Gets a copy of each tensor as it was before the kernel ran, and as it is now."""


def run_in_lockstep(runner: Runner, cpu_kernels: Kernels, scale: Scale) -> Agreement:
    """Run uneven chunks and decode rounds, but none that the device pads, since its shapes would differ."""
    rounds, agreement = [rows for rows in scale.rounds if runner.round_rows(rows) == rows], Agreement()
    device, cpu = (
        Script("lockstep", each, scale).decode(rounds, scale.chunks).way()
        for each in (runner, start_runner(cpu_kernels, runner.load))
    )
    for task, _ in zip(device.tasks(), cpu.tasks(), strict=True):
        follower = _Follower(agreement)
        with _observed(device.runner, follower.note_device):
            device.runner.run(task)
        with _observed(cpu.runner, follower.follow):
            cpu.runner.run(task)
        if agreement.problem:
            break
    return agreement


@contextmanager
def _observed(runner: Runner, observer: _Observer) -> Iterator[None]:
    def intercept(kernel: str, arguments: Arguments, proceed: Callable[[Arguments], Any]) -> Any:
        call, before = _describe(*unwrapped(kernel, arguments)), dict[str, Tensor]()
        if not call.tensors:
            return proceed(arguments)

        def observe() -> None:
            copies = _copies(call)
            # A routing is new memory, all of which counts as written.
            before.update({name: -1 - copies[name] for name in routing})
            observer(call, {name: Change(before.pop(name), now) for name, now in copies.items()})

        runner.kernels.call(lambda: before.update(_copies(call)))
        result = proceed(arguments)
        routing = {"places": result.places, "weights": result.weights} if isinstance(result, Routing) else {}
        call.tensors |= routing
        runner.kernels.call(observe)
        return result

    with intercepting(runner.kernels, intercept):
        yield


def _describe(kernel: str, arguments: Arguments) -> _Call:
    parts = dict(parts_of(arguments, _IN_OWN_LAYOUT))
    tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor) and part.dim() > 1}
    rounds = any(isinstance(part, Rounding) and part != Rounding.NONE for part in parts.values())
    return _Call(kernel, shapes_of(arguments), tensors, rounds)


def _copies(call: _Call) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in call.tensors.items()}


class _Follower:
    """It follows one task. What a kernel wrote is what changed, so no kernel need be known by name."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self._on_device: deque[dict[str, _Result]] = deque()
        self._calls: Counter[str] = Counter()

    def note_device(self, _: _Call, changes: dict[str, Change]) -> None:
        results = {
            name: _Result(change.after, other_bits(*change).any(-1)) for name, change in changes.items()
        }
        self._on_device.append(results)

    def follow(self, call: _Call, changes: dict[str, Change]) -> None:
        """The last tensor that the CPU wrote is the result. In others, rows that it alone wrote may be scratch."""
        self._calls[call.kernel] += 1
        on_device = self._on_device.popleft()
        names = [name for name in reversed(changes) if other_bits(*changes[name]).any()]
        for name in names:
            expected, written = changes[name].after, other_bits(*changes[name])
            if call.rounds:  # a value may round to what was there already, where the device's does not
                written |= written.any(-1, keepdim=True)
            if name != names[0]:
                written &= on_device[name].rows_written[..., None]
            actual = on_device[name].values.to(expected.dtype).where(written, expected)
            self._judge(call, name, expected, actual, written)
            call.tensors[name].copy_(actual.where(written, call.tensors[name]))

    def _judge(self, call: _Call, name: str, expected: Tensor, actual: Tensor, written: Tensor) -> None:
        errors, agreement = _errors(expected, actual, written), self._agreement
        if call.rounds and (errors > TOLERANCE).sum() <= 1 + _MOST_ON_AN_EDGE * written.sum():
            errors[errors <= _WIDEST_STEP] = 0  # a value on the edge of a step may fall either way
        agreement.errors[call.kernel] = max(agreement.errors.get(call.kernel, 0), errors.max().item())
        for place in (errors > TOLERANCE).nonzero()[:1].tolist():
            agreement.problem = agreement.problem or (
                f"Kernel {call.kernel} (call {self._calls[call.kernel]} in its task) departs from the CPU's on "
                f"the same inputs: {name}{place} is {actual[*place].item()!r} instead of "
                f"{expected[*place].item()!r}. Its shapes are {call.shapes}."
            )


def _errors(expected: Tensor, actual: Tensor, written: Tensor) -> Tensor:
    """Whole numbers must be equal. Reals are measured against their row, or against 1 if it is smaller."""
    if not expected.is_floating_point():
        return (expected != actual).float()
    sizes = expected.where(written & expected.isfinite(), 0).abs().amax(-1, keepdim=True).clamp(min=1)
    errors = ((actual - expected).abs() / sizes).nan_to_num(torch.inf, torch.inf)
    return errors.where(written & (expected != actual), 0)
