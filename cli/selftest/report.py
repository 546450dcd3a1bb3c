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

    def describe(self) -> Iterator[str]:
        """Cases that failed in the same words are named together."""
        failures: dict[str, list[str]] = {}
        for case in self.cases:
            if case.status == "failed":
                failures.setdefault(case.detail, []).append(case.case)
            else:
                yield from indent(case.detail, _INDENT).splitlines()
        for detail, names in failures.items():
            yield f"{_INDENT}FAILED {'; '.join(names)}"
            yield from indent(detail, 2 * _INDENT).splitlines()
        passed = sum(case.status == "passed" for case in self.cases)
        tally = f"{passed} of {len(self.cases)} passed, in {self.seconds:.0f} s."
        yield _INDENT + ("Skipped." if self.status == "skipped" else tally)


class Report(Struct, frozen=True):
    ok: bool
    seconds: float
    machine: Machine
    stages: list[StageReport]

    def verdict(self) -> str:
        failed, skipped = (
            ", ".join(stage.name for stage in self.stages if stage.status == status)
            for status in ("failed", "skipped")
        )
        took = f"in {self.seconds:.0f} s"
        verdict = f"FAILED {took}: {failed}." if failed else f"Passed {took}."
        return f"{verdict} Skipped: {skipped}." if skipped else verdict
