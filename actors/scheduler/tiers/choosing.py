"""How much of a prompt the tiers can bring back, and whether that beats computing it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.tiers.tier import Tier
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS


class Choice(NamedTuple):
    """Restore the pages up to `end`, from these tiers."""

    end: int
    tiers: Sequence[Tier] = ()


def choose(
    request: Request, first: int, most: int, tiers: Sequence[Tier], memory: Memory, chunks: Chunks
) -> Choice:
    """The device has the pages before `first`. The tiers come fastest first.

    The search is by bisection, so it may miss a gap in what they hold. The restore finds that.
    """
    best, best_gain, reached, seconds = Choice(first), 0.0, first, 0.0
    has: list[Callable[[bytes], bool]] = [group.pool.has for group in memory.groups]
    for count, tier in enumerate(tiers, 1):
        has = [tier.extend(test, group, request.owner) for group, test in enumerate(has)]
        if (end := memory.hit_end(request, most, has)) <= reached:
            continue
        on_device = max(reached, memory.groups[0].hit_end(request, end, memory.groups[0].pool.has))
        seconds += tier.backlog_seconds
        seconds += (end - on_device) * tier.read_seconds(0) + sum(
            (end - max(reached, group.first_needed(end * PAGE_TOKENS))) * tier.read_seconds(index)
            for index, group in enumerate(memory.groups[1:], 1)
        )
        rows = Rows(0, first * PAGE_TOKENS, (end - first) * PAGE_TOKENS, sample=False)
        if (gain := chunks.seconds([rows], chunks.machine.steps) - seconds) > best_gain:
            best, best_gain = Choice(end, tiers[:count]), gain
        reached = end
    return best


def tier_with(request: Request, group: int, key: bytes, tiers: Sequence[Tier]) -> Tier | None:
    return next((tier for tier in tiers if tier.has(tier.name_of(group, key, request.owner))), None)
