"""`bench trace`: a replay on one server, and then the same on its peer."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from msgspec import Struct

from tf_actor.actors.simulator.traffic import Conversation, Served
from tf_actor.cli.bench.output import print_lines, progress
from tf_actor.cli.bench.prompts import SAMPLING, STEADY, EndlessText, Prompts
from tf_actor.cli.bench.trace.report import Run, describe, print_report, ratios, summarise
from tf_actor.cli.bench.trace.scaling import Pace, Scaling, fit, load, needs_pace
from tf_actor.cli.client import Busy, Client, Request, clock, connect, fresh_salt, run, together
from tf_actor.cli.printing import print_json
from tf_actor.protocol.families.spec import MAX_CONTEXT

_USABLE_CONTEXT = 0.95
"""We only estimate how many tokens the server will make of a prompt."""
_SHORT_PROBE, _LONG_PROBE, _PROBE_OUTPUT = 256, 2048, 16


class TraceReport(Struct):
    url: str
    model: str
    peer_url: str | None
    peer_model: str | None
    scaling: Scaling
    server: Run
    peer: Run | None
    ratios: dict[str, float]


@dataclass(frozen=True)
class _Target:
    client: Client
    prompts: Prompts

    async def probe(self, tokens: int) -> tuple[tuple[int, float], float]:
        """Return a cold prompt's tokens and seconds, and the seconds of each output token."""
        reply = await self.client.complete_cold(self.prompts.request(tokens, _PROBE_OUTPUT, "bench") | STEADY)
        decoding = reply.token_times[-1] - reply.token_times[0]
        return (reply.prompt_tokens, reply.first_token_s), decoding / max(1, reply.completion_tokens - 1)

    async def pace(self, context: int) -> Pace:
        short, per_output_token = await self.probe(min(_SHORT_PROBE, context // 4))
        long, _ = await self.probe(min(_LONG_PROBE, context // 2))
        return Pace.through(short, long, per_output_token)

    async def replay(self, conversations: Sequence[Conversation], salt: str) -> list[Served]:
        """The salt also seeds the text, so even a server that ignores it has nothing from an earlier run."""
        text = EndlessText(salt)
        # Prompts are written first, since a pause in this process would read as a gap.
        requests = [self._requests(each, text, salt) for each in conversations]
        began_at = clock()
        talks = await together(
            self._talk(*pair, began_at) for pair in zip(conversations, requests, strict=True)
        )
        return [turn for talk in talks for turn in talk]

    def _requests(self, conversation: Conversation, text: EndlessText, salt: str) -> list[Request]:
        common = SAMPLING | STEADY | {"user": conversation.caller, "cache_salt": salt}
        return [
            common | {"prompt": self.prompts.quote(text, turn.passages), "max_tokens": turn.output_tokens}
            for turn in conversation.turns
        ]

    async def _talk(
        self, conversation: Conversation, requests: list[Request], began_at: float
    ) -> list[Served]:
        async def take_turn(index: int) -> Served:
            turn = conversation.turns[index]
            ready_at = max([(await tasks[each]).ended_at for each in turn.after], default=0.0)
            await asyncio.sleep(began_at + ready_at + turn.wait - clock())
            return await self._send(conversation, requests[index], began_at)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(take_turn(index)) for index in range(len(requests))]
        return [task.result() for task in tasks]

    async def _send(self, conversation: Conversation, request: Request, began_at: float) -> Served:
        sent_at = clock() - began_at
        try:
            reply = await self.client.complete(request)
        except Busy:
            return Served(conversation, sent_at, clock() - began_at)
        arrivals = [time - began_at for time in reply.token_times]
        cached = reply.cached_tokens if reply.mentions_cache else None
        counts = reply.prompt_tokens, reply.completion_tokens, cached
        return Served(conversation, sent_at, clock() - began_at, arrivals, *counts)


def main(args: argparse.Namespace) -> int:
    report = run(_measure(load(args), args))
    if args.json:
        print_json(report)
        return 0
    print_report(report.scaling, [report.server, *filter(None, [report.peer])])
    print_lines([f"Server: {report.model} at {report.url}"])
    if report.peer:
        print_lines([f"Peer: {report.peer_model} at {report.peer_url}"])
    return 0


async def _measure(trace: Sequence[Conversation], args: argparse.Namespace) -> TraceReport:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(args.url, args.model, args.api_key))]
        if args.peer:
            peer = connect(args.peer, args.peer_model, args.peer_api_key)
            clients.append(await stack.enter_async_context(peer))
        context = int(_USABLE_CONTEXT * min(client.context_length or MAX_CONTEXT for client in clients))
        targets = [await _warm_up(client, context) for client in clients]
        pace = await targets[0].pace(context) if needs_pace(args) else None
        conversations, scaling = fit(trace, args, context, pace)
        for line in describe(scaling):
            progress(line)
        salt, runs = fresh_salt(), []
        for label, target in zip(("server", "peer"), targets, strict=False):
            progress(f"Replaying on {target.client.url}")
            runs.append(summarise(label, await target.replay(conversations, salt)))
    first = clients[0].url, clients[0].model
    if not args.peer:
        return TraceReport(*first, None, None, scaling, runs[0], None, {})
    return TraceReport(*first, clients[1].url, clients[1].model, scaling, runs[0], runs[1], ratios(*runs))


async def _warm_up(client: Client, context: int) -> _Target:
    progress(f"Warming up {client.url}")
    target = _Target(client, await Prompts.calibrate(client))
    await target.probe(min(_SHORT_PROBE, context // 4))
    return target
