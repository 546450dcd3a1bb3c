"""Whether a device gives the same bits however the work is batched, sliced, replayed or divided among ranks."""

from collections.abc import Iterable

from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.workers.exactness.comparing import difference
from tf_actor.workers.exactness.ways import Way
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.cases import Case
from tf_actor.workers.selftest.messages import Outcome
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.scripts import Scale, Script

_RIDE_ROWS, _RIDES = 7, 4


def check_batches(rig: Rig, case: Case) -> Outcome:
    runner, scale = rig.start(case), rig.scale
    uneven = Script("uneven chunks and decode rounds", runner, scale).decode(scale.rounds, scale.chunks)
    whole = Script("one chunk beside another prompt", runner, scale).prefill([scale.prompt], beside=True)
    return _compare(case, _plain_prefill(runner, scale), [uneven.way(), whole.way()])


def check_slices(rig: Rig, case: Case) -> Outcome:
    runner, scale = rig.start(case), rig.scale
    sliced = Script("slices, with and between decode rounds", runner, scale, sliced=True)
    return _compare(case, _plain_prefill(runner, scale), [sliced.ride(scale.chunks[::-1]).way()])


def check_graphs(rig: Rig, case: Case) -> Outcome:
    runner, scale = rig.start(case), rig.scale
    eager, replayed = (_rounds(name, runner, scale) for name in ("eager rounds", "replayed rounds"))
    _record_rounds(runner, scale)
    outcome = _compare(case, eager.way(), [replayed.way(replayed=True)])
    if outcome.status == "failed" or not runner.kernels.most_replayed_ride_rows:
        return outcome
    runner.record_rides()
    eager, replayed = (
        Script(f"{name} rides", runner, scale).ride_whole(_RIDE_ROWS, _RIDES)
        for name in ("eager", "replayed")
    )
    return _compare(case, eager.way(), [replayed.way(replayed=True)])


def check_ranks(rig: Rig, case: Case) -> Outcome:
    """Each rank also runs the whole model by itself."""
    alone, divided, scale = rig.start(case), rig.start(case, divided=True), rig.scale
    _record_rounds(divided, scale)
    together = _rounds(f"{divided.peers.size} ranks", divided, scale).way(replayed=divided.replays)
    return _compare(case, _rounds("one rank", alone, scale).way(), [together])


def _plain_prefill(runner: Runner, scale: Scale) -> Way:
    """Every position has an output, so a difference is seen where it starts."""
    return Script("a plain prefill", runner, scale).prefill([MAX_SCORED_ROWS]).way()


def _rounds(name: str, runner: Runner, scale: Scale) -> Script:
    return Script(name, runner, scale).decode(scale.rounds, [MAX_SCORED_ROWS, scale.prompt])


def _record_rounds(runner: Runner, scale: Scale) -> None:
    """Record them on padding alone and largest first, as a server does."""
    for rows in sorted(set(map(runner.round_rows, scale.rounds)), reverse=True):
        runner.rehearse_round(rows)


def _compare(case: Case, expected: Way, others: Iterable[Way]) -> Outcome:
    outputs, every_row = expected.run(), expected.runner.load.context
    problem = next(filter(None, (difference(expected, outputs, way, every_row) for way in others)), None)
    return Outcome(case.name, "failed", problem) if problem else Outcome(case.name, "passed")
