"""Running the stages in order, and saying how each went as it ends."""

import argparse
import asyncio
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tf_actor.cli.printing import print_json, printable
from tf_actor.cli.selftest.machine import find_machine
from tf_actor.cli.selftest.plan import plan_stages
from tf_actor.cli.selftest.report import (
    Report,
    StageReport,
    describe_machine,
    describe_stage,
    describe_verdict,
)
from tf_actor.cli.selftest.stage import Stage
from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.selftest.cases import MOST_RANKS
from tf_actor.workers.selftest.messages import Outcome

Show = Callable[[Iterable[str]], None]


def main(args: argparse.Namespace) -> int:
    """With --json the text goes to stderr, as progress."""

    def show(lines: Iterable[str]) -> None:
        for line in lines:
            print(printable(line), file=sys.stderr if args.json else sys.stdout, flush=True)

    if (args.tp or 1) > MOST_RANKS:
        raise OperatorError(f"--tp {args.tp} is more than the {MOST_RANKS} ranks that the selftest can run.")
    start, machine = time.monotonic(), find_machine(args.device or "auto", args.tp or 1)
    show(describe_machine(machine))
    with TemporaryDirectory(prefix="tf-actor-selftest-") as folder:
        stages = _run_until_stopped(plan_stages(machine, args.tp, Path(folder)), show)
    report = Report(
        all(stage.status != "failed" for stage in stages), time.monotonic() - start, machine, stages
    )
    show(["", describe_verdict(report)])
    if args.json:
        print_json(report)
    return 0 if report.ok else 1


def _run_until_stopped(stages: Sequence[Stage], show: Show) -> list[StageReport]:
    """SIGTERM does what Ctrl-C does, so that no server is left holding a GPU."""
    with asyncio.Runner() as runner:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return runner.run(run_stages(stages, show))


async def run_stages(stages: Sequence[Stage], show: Show) -> list[StageReport]:
    reports = []
    for stage in stages:
        show(["", *f"{stage.name}: {stage.summary}".splitlines()])
        start = time.monotonic()
        try:
            outcomes = await stage.run()
        except (OSError, OperatorError) as error:
            outcomes = [Outcome(stage.name, "failed", f"Its processes could not be started: {error}")]
        reports.append(StageReport.of(stage.name, time.monotonic() - start, outcomes))
        show(describe_stage(reports[-1]))
    return reports
