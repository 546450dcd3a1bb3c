"""`bench stall`: what a long prompt does to everybody else, on one server after another."""

import argparse
from contextlib import AsyncExitStack

from tf_actor.cli.bench.options import DEFAULT_URL
from tf_actor.cli.bench.output import progress
from tf_actor.cli.bench.prompts import Prompts
from tf_actor.cli.bench.stall_report import StallResult, print_results, summarise
from tf_actor.cli.bench.stall_scenario import SHORT_PROMPT_TOKENS, Scenario, Settings, Trace
from tf_actor.cli.client import Client, connect, run
from tf_actor.cli.printing import print_json


def main(args: argparse.Namespace) -> int:
    measured = run(_measure_all(args))
    results = [result for result, _ in measured]
    if args.json:
        print_json({"servers": results})
    else:
        print_results(results)
    if args.plot:
        from tf_actor.cli.bench.stall_plot import draw  # matplotlib takes a second to import

        draw(measured, args.plot)
    return 0


async def _measure_all(args: argparse.Namespace) -> list[tuple[StallResult, Trace]]:
    async with AsyncExitStack() as stack:
        servers = []
        for label, url in args.url or [(None, DEFAULT_URL)]:  # a bad last one should not waste the first
            client = await stack.enter_async_context(connect(url, args.model, args.api_key))
            client.require_context(max(args.prompt_tokens, 2 * SHORT_PROMPT_TOKENS) + 1, "--prompt-tokens")
            servers.append((label or client.url, client))
        return [await _measure(label, client, args) for label, client in servers]


async def _measure(label: str, client: Client, args: argparse.Namespace) -> tuple[StallResult, Trace]:
    settings = Settings(
        streams=args.streams,
        stream_tokens=args.stream_tokens,
        prompt_tokens=args.prompt_tokens,
        long_prompts=args.long_prompts,
        short_delay_s=args.short_delay,
        settle_s=args.settle,
    )
    scenario = Scenario(client, await Prompts.calibrate(client), settings)
    alone_s = recovery = None
    if not args.skip_alone:
        progress(f"{label}: the long prompt alone")
        alone_s = await scenario.pass_alone()
    progress(f"{label}: the long prompt under live streams")
    trace = await scenario.pass_under_streams()
    if not args.skip_cancel:
        progress(f"{label}: a hang-up in mid-pass")
        recovery = await scenario.hang_up(trace)
    return StallResult(label, client.url, client.model, summarise(trace, alone_s, recovery)), trace
