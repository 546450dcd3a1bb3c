"""Running the stages in order, and saying how each went as it ends."""

import argparse
import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tf_actor.cli.printing import print_json, printable
from tf_actor.cli.selftest.machine import find_machine
from tf_actor.cli.selftest.plan import only_named, plan_stages
from tf_actor.cli.selftest.report import Report, StageReport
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
    with TemporaryDirectory(prefix="tf-actor-selftest-") as folder:
        planned = plan_stages(machine, args.tp, Path(folder))
        planned = only_named(planned, args.stage) if args.stage else planned
        show(machine.describe())
        stages = _run_until_stopped(planned, show)
    report = Report(
        all(stage.status != "failed" for stage in stages), time.monotonic() - start, machine, stages
    )
    show(["", report.verdict()])
    if args.json:
        print_json(report)
    return 0 if report.ok else 1


def _run_until_stopped(stages: Sequence[Stage], show: Show) -> list[StageReport]:
    """However it is stopped, no server is left holding a GPU, and the stages that ended keep their reports."""
    reports: list[StageReport] = []

    async def collect() -> None:
        task = asyncio.current_task()
        assert task
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        for stage in stages:
            reports.append(await run_stage(stage, show))

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(collect())
    stopped = "The selftest was stopped before this stage ended."
    unfinished = (
        StageReport.of(stage.name, 0, [Outcome(stage.name, "failed", stopped)])
        for stage in stages[len(reports) :]
    )
    return [*reports, *unfinished]


async def run_stage(stage: Stage, show: Show) -> StageReport:
    show(["", *f"{stage.name}: {stage.summary}".splitlines()])
    start = time.monotonic()
    try:
        outcomes = await stage.run()
    except (OSError, OperatorError) as error:
        outcomes = [Outcome(stage.name, "failed", f"Its processes could not be started: {error}")]
    report = StageReport.of(stage.name, time.monotonic() - start, outcomes)
    show(report.describe())
    return report
