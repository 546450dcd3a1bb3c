"""The selftest's report, and its text."""

from collections.abc import Iterator
from textwrap import indent

from msgspec import Struct

from tf_actor.cli.selftest.machine import Machine
from tf_actor.workers.selftest.messages import Outcome, Status

_INDENT = "    "


class StageReport(Struct, frozen=True):
    name: str
    status: Status
    seconds: float
    cases: list[Outcome]

    @classmethod
    def of(cls, name: str, seconds: float, cases: list[Outcome]) -> "StageReport":
        statuses = {case.status for case in cases}
        status: Status = "failed" if "failed" in statuses else "passed" if "passed" in statuses else "skipped"
        return cls(name, status, seconds, cases)


class Report(Struct, frozen=True):
    ok: bool
    seconds: float
    machine: Machine
    stages: list[StageReport]


def describe_machine(machine: Machine) -> Iterator[str]:
    device = "Triton's interpreter" if machine.is_interpreted else "the CPU"
    gpus = ", ".join(gpu.name for gpu in machine.gpus)
    yield f"Testing {gpus or device}, with {machine.cores} cores, on {machine.system}."
    yield ", ".join(f"{package} {version}" for package, version in machine.versions.items())


def describe_stage(stage: StageReport) -> Iterator[str]:
    """Cases that failed in the same words are named together."""
    failures: dict[str, list[str]] = {}
    for case in stage.cases:
        if case.status == "failed":
            failures.setdefault(case.detail, []).append(case.case)
        else:
            yield from indent(case.detail, _INDENT).splitlines()
    for detail, names in failures.items():
        yield f"{_INDENT}FAILED {'; '.join(names)}"
        yield from indent(detail, 2 * _INDENT).splitlines()
    passed = sum(case.status == "passed" for case in stage.cases)
    tally = (
        "Skipped."
        if stage.status == "skipped"
        else f"{passed} of {len(stage.cases)} passed, in {stage.seconds:.0f} s."
    )
    yield _INDENT + tally


def describe_verdict(report: Report) -> str:
    failed, skipped = (
        ", ".join(stage.name for stage in report.stages if stage.status == status)
        for status in ("failed", "skipped")
    )
    verdict = (
        f"FAILED in {report.seconds:.0f} s: {failed}." if failed else f"Passed in {report.seconds:.0f} s."
    )
    return f"{verdict} Skipped: {skipped}." if skipped else verdict
