"""When a prompt that fits is left in the queue, because its caller has enough like it under way."""

from collections.abc import Iterable, Sequence

from tf_actor.actors.scheduler.callers import RELAYED_KEY, USER
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.shares import victim_by_count

_FAR_LONGER = 4  # A prompt with so many times the work left holds back no other, which would overtake it.


def _comparable(prompts: Iterable[Request], uncached: int) -> list[Request]:
    return [each for each in prompts if each.prefill_end - each.planned <= _FAR_LONGER * uncached]


def has_enough_long(request: Request, uncached: int, long: Sequence[Request], most: int) -> bool:
    """Whether its key has the `most` long prompts in prefill. That holds back no user's first."""
    key = request.callers[RELAYED_KEY]
    of_key = [each for each in _comparable(long, uncached) if each.callers[RELAYED_KEY] is key]
    return len(of_key) >= most and any(each.callers == request.callers for each in of_key)


def has_one_like_it(request: Request, uncached: int, unseated: Sequence[Request]) -> bool:
    is_long = request.place.size == "long"
    level = RELAYED_KEY if is_long else USER
    return any(
        each.callers[level] is request.callers[level]
        and (each.place.size == "long") == is_long
        and each.priorities[USER] <= request.priorities[USER]
        and not each.paused
        for each in (_comparable(unseated, uncached) if is_long else unseated)
    )


def would_find_no_seat(request: Request, uncached: int, running: Sequence[Request], seats: int) -> bool:
    """Whether those that are ready before it take every seat, and none of them would be paused for it."""
    if request.generation.max_tokens == 1 or len(running) < seats:
        return False
    earlier = [
        each
        for each in running
        if each.generation.max_tokens > 1 and not each.paused and each.prefill_end - each.planned <= uncached
    ]
    return len(earlier) >= seats and not victim_by_count(request, earlier, lambda caller: caller.slots.count)
