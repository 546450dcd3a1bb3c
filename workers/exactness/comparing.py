"""The first difference between two ways of running the same rows."""

import msgspec
import torch
from torch import Tensor

from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.workers.exactness.tracing import Change, Trace
from tf_actor.workers.exactness.ways import Outputs, Way
from tf_actor.workers.runner import Runner

_SHARED_BYTES = 2048

Finding = tuple[tuple[int, ...], str]
"""Where something was seen, and what."""


def difference(expected: Way, outputs: Outputs, actual: Way, traced_rows: int) -> str | None:
    """Run `actual`, and say where it first departs from `expected`, which gave these outputs.

    Only then are both run again, tracing so many rows up to the first that differs. Every rank of `actual`
    must call this, and all take the same path and get the same answer, whichever of them saw the difference.
    """
    found = actual.run()
    shared = sorted(outputs.keys() & found.keys())
    if not shared:
        raise ValueError(f"{expected.name} and {actual.name} have no output in common")
    row = next((row for row in shared if repr(outputs[row]) != repr(found[row])), None)  # NaN equals NaN here
    verdict = _earliest(actual.runner, row and (row, _describe_outputs(outputs[row], found[row])))
    if not verdict:
        return None
    (slot, position), symptom = verdict
    positions = range(max(0, position + 1 - traced_rows), position + 1)
    cause = _earliest(
        actual.runner, first_divergence(expected.trace(slot, positions), actual.trace(slot, positions))
    )
    detail = (
        cause[1] if cause else f"At position {position}, {symptom} No kernel differed when both ran again."
    )
    return f"The same rows gave other bits in {actual.name} than in {expected.name}. {detail}"


def _describe_outputs(expected: SampledToken, actual: SampledToken) -> str:
    wanted, found = (((each.token, each.logprob), *each.alternatives) for each in (expected, actual))
    first, second = next(pair for pair in zip(wanted, found, strict=True) if repr(pair[0]) != repr(pair[1]))
    return f"the token and logprob are {second} instead of {first}."


def _earliest(runner: Runner, mine: Finding | None) -> Finding | None:
    """Return the earliest of all the ranks' findings."""
    peers = runner.peers
    if peers.size == 1:
        return mine
    said = mine and (mine[0], f"{mine[1]} (Seen by rank {peers.rank}.)"[-_SHARED_BYTES // 2 :])
    table = torch.zeros(_SHARED_BYTES, peers.size, device=runner.kernels.device)
    table[:, peers.rank] = torch.tensor(list(msgspec.json.encode(said).ljust(_SHARED_BYTES)))
    peers.gather_columns(table, [range(rank, rank + 1) for rank in range(peers.size)])
    findings = (msgspec.json.decode(bytes(text), type=Finding | None) for text in table.T.int().tolist())
    return min(filter(None, findings), key=lambda finding: finding[0], default=None)


def other_bits(expected: Tensor, actual: Tensor) -> Tensor:
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    return expected.view(whole) != actual.view(whole)


def first_divergence(expected: Trace, actual: Trace) -> Finding | None:
    """The first kernel to write other values. Its inputs were written earlier, so they were the same."""
    for index, (step, writes) in enumerate(actual.items()):
        others = expected[step].changes if step in expected else {}
        for name in reversed([name for name in writes.changes if name in others]):  # results come last
            if values := _first_other_value(others[name], writes.changes[name]):
                return (index,), (
                    f"Kernel {step.kernel} (call {step.occurrence + 1} in {step.place}) is the first to differ: "
                    f"at position {step.position}, {name}{values}. "
                    f"Its shapes are {writes.shapes} instead of {expected[step].shapes}."
                )
    return None


def _first_other_value(expected: Change, actual: Change) -> str | None:
    """Values that neither side wrote are left over from other work."""
    written = other_bits(*actual)
    if expected.after.shape == actual.after.shape:
        wanted, written = expected.after, written | other_bits(*expected)
    elif expected.after.dtype == actual.after.dtype and len(actual.after) < len(expected.after):
        # One of several ranks has only some of the columns, so each of its values must be among the others.
        distances = (actual.after[:, None] - expected.after).abs().nan_to_num(torch.inf)
        wanted = expected.after[distances.argmin(1)]
    else:
        return None
    for (column,) in (written & other_bits(wanted, actual.after)).nonzero()[:1].tolist():
        return f"[{column}] is {actual.after[column].item()!r} instead of {wanted[column].item()!r}"
    return None
