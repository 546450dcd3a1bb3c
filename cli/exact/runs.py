"""The three ways to run the cases: alone, under a long prefill, and from the prefix cache."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tf_actor.cli.bench.timeline import Span
from tf_actor.cli.client import Client, Reply, clock, fresh_salt, together
from tf_actor.cli.exact.cases import Case, token_ids


@dataclass(frozen=True)
class LoadedRun:
    replies: list[Reply]
    salts: list[str]
    prefills: list[Span]
    """Each runs from sending a long prompt to its first token."""


async def run_alone(client: Client, cases: list[Case]) -> list[Reply]:
    return [await client.complete_cold(case.request) for case in cases]


async def run_loaded(client: Client, cases: list[Case], concurrency: int, load_tokens: int) -> LoadedRun:
    salts = [fresh_salt() for _ in cases]
    load = _Load(client, load_tokens)

    async def run_case(index: int) -> Reply:
        reply = await client.complete_cold(cases[index].request, salt=salts[index])
        load.cases_finished += 1
        return reply

    async with asyncio.TaskGroup() as group:
        loading = group.create_task(load.keep_going())
        await load.replies[0].accepted.wait()  # so that the long prompt reaches the device first
        replies = await _run_mixed(len(cases), concurrency, run_case)
        await load.confirmed.wait()
        loading.cancel()
    return LoadedRun(replies, salts, load.spans())


async def run_cached(client: Client, cases: list[Case], concurrency: int, salts: list[str]) -> list[Reply]:
    def run_case(index: int) -> Awaitable[Reply]:
        return client.complete(cases[index].request | {"cache_salt": salts[index]})

    return await _run_mixed(len(cases), concurrency, run_case)


async def _run_mixed(
    count: int, concurrency: int, run_case: Callable[[int], Awaitable[Reply]]
) -> list[Reply]:
    """Start cases from both ends of the list in turn, so that short and long ones share batches."""
    places = asyncio.Semaphore(concurrency)
    replies: dict[int, Reply] = {}

    async def run_in_turn(index: int) -> None:
        async with places:
            replies[index] = await run_case(index)

    await together(map(run_in_turn, sorted(range(count), key=lambda index: min(index, count - 1 - index))))
    return [replies[index] for index in range(count)]


class _Load:
    """Sends one cold long prompt after another."""

    def __init__(self, client: Client, tokens: int) -> None:
        self.cases_finished = 0
        self.confirmed = asyncio.Event()
        """It is set once a prompt has been answered, which shows that it was accepted and computed cold."""
        self._client = client
        self._tokens = tokens
        self.replies = [Reply()]

    async def keep_going(self) -> None:
        while True:
            finished_before, started_at = self.cases_finished, clock()
            request = {"prompt": token_ids(fresh_salt(), self._tokens), "max_tokens": 1, "user": "load"}
            await self._client.complete_cold(request, self.replies[-1])
            self.confirmed.set()
            # A server that runs prompts whole would give the cases one token per long prompt. The first
            # prompt proves no such thing: where headers come only with a token, the cases start after it.
            if self.cases_finished == finished_before and len(self.replies) > 1:
                await asyncio.sleep(clock() - started_at)
            self.replies.append(Reply())

    def spans(self) -> list[Span]:
        return [
            Span(reply.sent_at, reply.token_times[0] if reply.token_times else math.inf)
            for reply in self.replies
        ]
