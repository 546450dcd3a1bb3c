"""`bench speed`: prefill and decode rates, of one server or of two in alternation."""

import argparse
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import median
from typing import Literal

from msgspec import Struct

from tf_actor.cli.bench.output import print_lines, print_table, progress
from tf_actor.cli.bench.prompts import Prompts
from tf_actor.cli.bench.timeline import rates_while_all_live
from tf_actor.cli.client import Client, connect, run, together
from tf_actor.cli.printing import print_json
from tf_actor.protocol.errors import OperatorError

STREAM_PROMPT_TOKENS = 32
WARM_UP_TOKENS = 8


class Measurement(Struct):
    tokens_per_s: float
    """This is the median of `runs`."""
    runs: list[float]
    tokens: int
    """The server counts them: the prompt's for prefill, and all that it generated for decode."""


class CaseResult(Struct):
    phase: Literal["prefill", "decode"]
    size: int
    """This is the prompt tokens asked for, or the number of streams."""
    server: Measurement
    peer: Measurement | None
    ratio: float | None


class SpeedReport(Struct):
    url: str
    model: str
    peer_url: str | None
    peer_model: str | None
    cases: list[CaseResult]


@dataclass(frozen=True)
class _Sample:
    tokens_per_s: float
    tokens: int


@dataclass(frozen=True)
class _Target:
    client: Client
    prompts: Prompts

    async def prefill(self, prompt_tokens: int) -> _Sample:
        reply = await self.client.complete_cold(self.prompts.request(prompt_tokens, 1, "bench"))
        return _Sample(reply.prompt_tokens / reply.first_token_s, reply.prompt_tokens)

    async def decode(self, streams: int, tokens: int, context: int) -> _Sample:
        requests = [self.prompts.request(context, tokens, "bench") for _ in range(streams)]
        replies = await together(self.client.complete_cold(request) for request in requests)
        chunk_rates = rates_while_all_live([reply.token_times for reply in replies])
        if chunk_rates is None:
            raise OperatorError(
                f"{self.client.url} never had {streams} stream(s) live at once. "
                "Let it run more in parallel, lower --streams or raise --decode-tokens."
            )
        # Some servers put several tokens in a chunk.
        rate = sum(
            chunk_rate * reply.completion_tokens / len(reply.token_times)
            for chunk_rate, reply in zip(chunk_rates, replies, strict=True)
        )
        return _Sample(rate, sum(reply.completion_tokens for reply in replies))


def main(args: argparse.Namespace) -> int:
    report = run(_measure(args))
    if args.json:
        print_json(report)
    else:
        _print_report(report)
    return 0


async def _measure(args: argparse.Namespace) -> SpeedReport:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(args.url, args.model, args.api_key))]
        if args.peer:
            peer = connect(args.peer, args.peer_model, args.peer_api_key)
            clients.append(await stack.enter_async_context(peer))
        targets = [await _warm_up(client, args) for client in clients]
        cases = [await _measure_case(targets, "prefill", size, args) for size in args.prefill_tokens]
        cases += [await _measure_case(targets, "decode", size, args) for size in args.streams]
    peer_url, peer_model = (clients[1].url, clients[1].model) if args.peer else (None, None)
    return SpeedReport(clients[0].url, clients[0].model, peer_url, peer_model, cases)


async def _warm_up(client: Client, args: argparse.Namespace) -> _Target:
    client.require_context(max(args.prefill_tokens) + 1, "--prefill-tokens")
    client.require_context(args.context_tokens + args.decode_tokens, "--decode-tokens")
    progress(f"Warming up {client.url}")
    target = _Target(client, await Prompts.calibrate(client))
    await target.prefill(min(args.prefill_tokens))
    await together(
        client.complete_cold(target.prompts.request(STREAM_PROMPT_TOKENS, WARM_UP_TOKENS, "bench"))
        for _ in range(max(args.streams))
    )
    return target


async def _measure_case(
    targets: list[_Target], phase: Literal["prefill", "decode"], size: int, args: argparse.Namespace
) -> CaseResult:
    progress(f"Measuring {title_of(phase, size)}")
    samples: list[list[_Sample]] = [[] for _ in targets]
    turns = list(zip(targets, samples, strict=True))
    for _ in range(args.repeat):
        for target, taken in turns:
            if phase == "prefill":
                taken.append(await target.prefill(size))
            else:
                taken.append(await target.decode(size, args.decode_tokens, args.context_tokens))
        turns.reverse()  # so that a drift in the machine's speed favours neither
    server, *peers = map(_summarise, samples)
    if not peers:
        return CaseResult(phase, size, server, None, None)
    return CaseResult(phase, size, server, peers[0], server.tokens_per_s / peers[0].tokens_per_s)


def _summarise(samples: list[_Sample]) -> Measurement:
    runs = [sample.tokens_per_s for sample in samples]
    return Measurement(median(runs), runs, round(median(sample.tokens for sample in samples)))


def title_of(phase: str, size: int) -> str:
    if phase == "prefill":
        return f"prefill, {size:,} tokens"
    return f"decode, {size} stream{'s' if size > 1 else ''}"


def _print_report(report: SpeedReport) -> None:
    header = ["", "tokens", "tokens/s"]
    legend = [f"Server: {report.model} at {report.url}"]
    if report.peer_url:
        header += ["peer tokens", "peer tokens/s", "ratio"]
        legend.append(f"Peer: {report.peer_model} at {report.peer_url}")
    rows = []
    for case in report.cases:
        row = [title_of(case.phase, case.size), *_cells(case.server)]
        if case.peer:
            row += [*_cells(case.peer), f"{case.ratio:.2f}x"]
        rows.append(row)
    print_table(header, rows)
    print_lines(legend)


def _cells(measurement: Measurement) -> list[str]:
    return [f"{measurement.tokens:,}", f"{measurement.tokens_per_s:,.1f}"]
