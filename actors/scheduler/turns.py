"""Whose prompt goes first.

Keys share the prefill time evenly, and so do the callers under each. Each user's shortest prompt goes first. A
prompt that needs less than a head start is served ahead of its caller's turn, so it overtakes at once. The oldest
prompt is owed a share of whatever overtakes it, so it never starves.

Prompts that share evenly all finish late. So if a key's earliest prompt is near its end, it is finished before
those of the key's other users go on, unless they are short.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

from tf_actor.actors.scheduler.callers import KEY, LEVELS, RELAYED_KEY, USER, Branch, Caller
from tf_actor.actors.scheduler.queue import Rank
from tf_actor.actors.scheduler.request import Request

_OLDEST_PROMPT_SHARE = 0.2
_HEAD_START = 10  # A prompt that needs less than so many reaction times overtakes at once.
_PATIENCE = 100  # A prompt waits for others' ends for at most so many reaction times of prefill, in all.
_SHORT_ROWS, _SHORT = 256, 5  # A prompt of so few rows, or reaction times, waits for no other's end.
_LARGEST_DEBT = 0.3  # The oldest prompt goes first once it is owed this share of the reaction time.


class Turns:
    """`reaction` is the time within which a cancel or a newcomer is seen."""

    def __init__(self) -> None:
        self._owed_to_oldest = 0.0
        self._deferred: set[Request] = set()
        self._patience_used: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        """Each has been deferred for so many seconds of prefill."""

    def rank(
        self, prompts: Sequence[Request], remaining: Callable[[Request], float], reaction: float
    ) -> list[Rank]:
        if len(prompts) == 1:
            self._deferred.clear()
            return [(0,)]
        seconds = {request: remaining(request) for request in prompts}
        self._deferred = {
            request
            for request, wait in _waits_for_earliest(prompts, seconds, reaction)
            if self._patience_used.get(request, 0.0) + wait <= _PATIENCE * reaction
        }
        ordered = _in_turns(self._contenders(prompts), KEY, seconds, _HEAD_START * reaction)
        favoured = _oldest(prompts) if self._is_owed(reaction) else None
        places = {request: place for place, request in enumerate(ordered)}
        return [(-1 if request is favoured else places.get(request, len(places)),) for request in prompts]

    def note_service(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], reaction: float
    ) -> None:
        """So many seconds of prefill were sent for `served`, out of `prompts`."""
        is_oldest = _oldest(prompts) in served
        # What is owed may be more than its caller's share, and must not keep that one's short prompts waiting.
        furthest = _HEAD_START * reaction / 2 if is_oldest and self._is_owed(reaction) else float("inf")
        for request in served:
            for caller in request.callers:
                charged = _service(caller) + _price(caller) * seconds / len(served)
                caller.service = max(caller.service, min(charged, caller.parent.least_service + furthest))
        for request in self._deferred:
            self._patience_used[request] = self._patience_used.get(request, 0.0) + seconds
        _raise_floors(self._contenders(prompts))
        if is_oldest:
            self._owed_to_oldest = max(0.0, self._owed_to_oldest - seconds)
        else:
            self._owed_to_oldest += seconds * _OLDEST_PROMPT_SHARE / (1 - _OLDEST_PROMPT_SHARE)

    def _contenders(self, prompts: Sequence[Request]) -> list[Request]:
        return [request for request in prompts if request not in self._deferred]

    def _is_owed(self, reaction: float) -> bool:
        return self._owed_to_oldest > _LARGEST_DEBT * reaction


def _service(caller: Caller) -> float:
    return max(caller.service, caller.parent.least_service)


def _price(caller: Caller) -> float:
    """Streams take a quarter of the device or so. If their caller pays double for prefill, it has half in all."""
    return 1 + caller.seats.count / (caller.parent.seats.count or 1)


def _waits_for_earliest(
    prompts: Sequence[Request], seconds: Mapping[Request, float], reaction: float
) -> Iterator[tuple[Request, float]]:
    """Yield those that could wait for their key's earliest, and for how long. A backlog is not waited for."""
    counts = Counter(request.callers[USER] for request in prompts)
    by_key: dict[Caller, list[Request]] = defaultdict(list)
    for request in sorted(prompts, key=lambda request: request.arrival):
        if seconds[request] > _SHORT * reaction and request.prefill_end - request.planned > _SHORT_ROWS:
            by_key[request.callers[RELAYED_KEY]].append(request)
    for first, *later in by_key.values():
        user, ends_in = first.callers[USER], seconds[first] * len(by_key)
        if counts[user] == 1 and not user.queued:
            yield from ((each, ends_in) for each in later if each.priorities[USER] >= first.priorities[USER])


def _in_turns(
    prompts: Sequence[Request], level: int, seconds: Mapping[Request, float], head_start: float
) -> Sequence[Request]:
    """Merge the prompts of this level's callers, keeping each caller's own order."""
    if len(prompts) == 1:
        return prompts
    if level not in LEVELS:
        return sorted(prompts, key=lambda request: (request.priorities[USER], seconds[request]))
    by_caller: dict[Caller, list[Request]] = defaultdict(list)
    for request in prompts:
        by_caller[request.callers[level]].append(request)
    turns: dict[Request, Rank] = {}
    for caller, own in by_caller.items():
        longest = 0.0
        for request in _in_turns(own, level + 1, seconds, head_start):
            longest = max(longest, seconds[request])
            turns[request] = request.priorities[level], _service(caller) + min(longest, head_start), longest
    return sorted(turns, key=turns.__getitem__)


def _raise_floors(prompts: Sequence[Request]) -> None:
    """A caller that waits for a better priority holds no floor down."""
    least: dict[Branch, tuple[int, float]] = {}
    for request in prompts:
        for caller, priority in zip(request.callers, request.priorities, strict=True):
            own = priority, _service(caller)
            least[caller.parent] = min(own, least.get(caller.parent, own))
    for parent, (_, service) in least.items():
        parent.least_service = service


def by_arrival(prompts: Sequence[Request]) -> list[Rank]:
    """Rank them as they came, except that a prompt waits for any whose better priority counts against it."""
    best: dict[Branch, int] = {}
    for request in prompts:
        for level in RELAYED_KEY, USER:
            parent, priority = request.callers[level].parent, request.priorities[level]
            best[parent] = min(priority, best.get(parent, priority))

    def rank(request: Request) -> Rank:
        (key, relayed, _), (among_keys, among_relayed, own) = request.callers, request.priorities
        return among_keys, among_relayed - best[key], own - best[relayed], request.arrival

    return list(map(rank, prompts))


def _oldest(prompts: Sequence[Request]) -> Request:
    ranks = by_arrival(prompts)
    return prompts[ranks.index(min(ranks))]
