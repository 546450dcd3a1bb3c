"""A fourth way to run the cases: with every slot taken, while visitors arrive for whom their streams pause."""

import asyncio
import re
from dataclasses import dataclass

import msgspec

from tf_actor.cli.bench.output import progress
from tf_actor.cli.client import Client, Reply, Request
from tf_actor.cli.exact.cases import Case, token_ids
from tf_actor.cli.exact.runs import run_cached
from tf_actor.protocol.messages.relay import CAPACITY_PATH, Capacity

_FEWEST_SLOTS_FOR_CASES, _SHARE_FOR_CASES = 4, 1 / 8
_VISITORS, _VISIT_TOKENS = 2, 4
_FILLER_TOKENS = 512
_PAUSES = re.compile(rb"^tf_actor_pauses_total (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class PausedRun:
    replies: list[Reply]
    pauses: int
    """The server counted so many meanwhile, those of its other clients included."""


async def run_paused(client: Client, cases: list[Case], salts: list[str]) -> PausedRun | None:
    """Return None if the server is no tf-actor engine, or if its KV cache is too small to fill every slot."""
    before, capacity = await _count_pauses(client), await client.page(CAPACITY_PATH)
    if before is None or capacity is None:
        return None
    room = msgspec.json.decode(capacity, type=Capacity)
    if (slots := room.slots) * _FILLER_TOKENS + max(case.total_tokens for case in cases) > room.kv_tokens:
        progress("The server's KV cache is too small for that, so pauses were not checked")
        return None
    for_cases = max(_FEWEST_SLOTS_FOR_CASES, min(len(cases), int(slots * _SHARE_FOR_CASES)))
    # A user's only stream is never paused, so the fillers leave that to the cases.
    others = {f"filler {index}": _FILLER_TOKENS for index in range(slots - for_cases)}
    others |= {f"visitor {index}": _VISIT_TOKENS for index in range(_VISITORS)}
    async with asyncio.TaskGroup() as group:
        tasks = []
        for user, tokens in others.items():  # One by one, so that a short queue refuses none.
            first = Reply()
            tasks.append(group.create_task(_keep_asking(client, user, tokens, first)))
            await first.accepted.wait()
        replies = await run_cached(client, cases, 2 * for_cases, salts)
        for task in tasks:
            task.cancel()
    return PausedRun(replies, (await _count_pauses(client) or before) - before)


async def _keep_asking(client: Client, user: str, tokens: int, first: Reply) -> None:
    most = min(tokens, (client.context_length or tokens) // 2)
    request: Request = {"prompt": token_ids(user, 1), "max_tokens": most, "user": user}
    await client.complete(request, first)
    while True:
        await client.complete(request)


async def _count_pauses(client: Client) -> int | None:
    found = _PAUSES.search(await client.page("/metrics") or b"")
    return int(float(found[1])) if found else None
