"""Run the cases every way, and compare each run with the run alone."""

import argparse

from tf_actor.cli.bench.output import progress
from tf_actor.cli.client import Busy, Client, Reply, connect, run
from tf_actor.cli.exact import recording
from tf_actor.cli.exact.cases import Case, built_in_cases
from tf_actor.cli.exact.outputs import first_difference, parse_steps
from tf_actor.cli.exact.pausing import PausedRun, run_paused
from tf_actor.cli.exact.recording import RecordedCase, Recording
from tf_actor.cli.exact.report import CaseResult, ExactReport, measure_overlap, print_report
from tf_actor.cli.exact.runs import run_alone, run_cached, run_loaded
from tf_actor.cli.printing import print_json
from tf_actor.protocol.errors import OperatorError

LOAD_MARGIN_TOKENS = 2
"""The long prompt's one token of output, and a BOS that the server may add."""


def main(args: argparse.Namespace) -> int:
    recorded = recording.load(args.compare) if args.compare else None
    report = run(_check(args, recorded))
    if args.json:
        print_json(report)
    else:
        print_report(report)
    return 0 if report.ok else 1


async def _check(args: argparse.Namespace, recorded: Recording | None) -> ExactReport:
    wanted: list[Case] = list(recorded.cases) if recorded else built_in_cases()
    async with connect(args.url, args.model, args.api_key) as client:
        cases = [case for case in wanted if client.fits(case.total_tokens)]
        if not cases:
            raise OperatorError(f"No case fits {client.url}'s context of {client.context_length} tokens.")
        progress(f"Running {len(cases)} cases alone")
        baselines = [
            RecordedCase(case.name, case.request, parse_steps(reply.logprobs))
            for case, reply in zip(cases, await run_alone(client, cases), strict=True)
        ]
        if args.record:
            recording.save(args.record, client.model, baselines)
        load_tokens = _fit_load(client, args.load_tokens)
        progress(f"Running them together, under prompts of {load_tokens:,} tokens")
        loaded = await run_loaded(client, cases, args.concurrency, load_tokens)
        progress("Running them again, from the prefix cache")
        cached = await run_cached(client, cases, args.concurrency, loaded.salts)
        progress("Running them again, with every slot taken")
        paused = await _try_paused(client, cases, loaded.salts)

    runs = {"loaded": loaded.replies, "cached": cached} | ({"paused": paused.replies} if paused else {})
    results = [
        _judge(case, baselines[index], {name: replies[index] for name, replies in runs.items()})
        for index, case in enumerate(cases)
    ]
    different = sum(bool(result.differences) for result in results)
    overlap = measure_overlap(loaded.replies, loaded.prefills)
    return ExactReport(
        ok=not different and overlap.cases_in_flight > 0,
        url=client.url,
        model=client.model,
        recorded_model=recorded.model if recorded else None,
        identical=len(results) - different,
        different=different,
        cache_hits=sum(result.cached_tokens > 0 for result in results),
        load_tokens=load_tokens,
        overlap=overlap,
        pauses=paused.pauses if paused else None,
        skipped=[case.name for case in wanted if not client.fits(case.total_tokens)],
        cases=results,
    )


async def _try_paused(client: Client, cases: list[Case], salts: list[str]) -> PausedRun | None:
    """It overfills the server on purpose, which a short queue does not allow."""
    paused = None
    try:
        paused = await run_paused(client, cases, salts)
    except* Busy:
        progress("The server's queue is too short for that, so pauses were not checked")
    return paused


def _fit_load(client: Client, tokens: int) -> int:
    if client.context_length is None:
        return tokens
    return min(tokens, client.context_length - LOAD_MARGIN_TOKENS)


def _judge(case: Case, alone: RecordedCase, replies: dict[str, Reply]) -> CaseResult:
    found = {
        "recording": first_difference(case.output, alone.output) if isinstance(case, RecordedCase) else None,
        **{
            run: first_difference(alone.output, parse_steps(reply.logprobs)) for run, reply in replies.items()
        },
    }
    differences = {comparison: difference for comparison, difference in found.items() if difference}
    cached = replies["cached"]
    return CaseResult(case.name, cached.prompt_tokens, len(alone.output), cached.cached_tokens, differences)
