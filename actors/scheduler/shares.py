"""The rules by which callers share anything that can be held: seats, the workers' slots and pages.

What is free goes to the caller that holds least. When nothing is, a caller takes from the one that holds most.
Both are settled among keys first, and then at each level under the key.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tf_actor.actors.scheduler.callers import KEY, LEVELS, USER, Branch, Caller, Holding
from tf_actor.actors.scheduler.request import Request

HoldingOf = Callable[[Branch], Holding]
Held = Callable[[Caller], float]

_LEAD = 2  # It takes so many more to lose one, so nothing goes back and forth, and nobody loses all that they hold.


def slots_of(caller: Branch) -> Holding:
    return caller.slots


def seats_of(caller: Branch) -> Holding:
    return caller.seats


def note_change(request: Request, holding_of: HoldingOf, change: int) -> None:
    """Whoever gains or gives up one goes behind those who hold as many."""
    holding_of(request.callers[KEY].parent).count += change
    for caller in request.callers:
        holding = holding_of(caller)
        holding.count, holding.turn = holding.count + change, caller.parent.next_turn()


def standing(request: Request, holding_of: HoldingOf) -> tuple[int, ...]:
    """The lowest has the best claim. Turns differ, so a level counts only among callers with one parent."""
    key, relayed, user = map(holding_of, request.callers)
    among_keys, among_relayed, own = request.priorities
    is_users_only_stream = request.seat.is_lent and not user.count
    return (
        *(among_keys, key.count, key.turn, not is_users_only_stream),
        *(among_relayed, relayed.count, relayed.turn),
        *(own, user.count, request.generated == 0, user.turn, request.arrival),
    )


def level_between(one: Request, other: Request) -> int:
    """Return the level at which their callers part, or the last if they never do."""
    return next((level for level in LEVELS if one.callers[level] is not other.callers[level]), USER)


def richest_rivals(
    claimant: Request, holders: Sequence[Request], held: Held
) -> Iterator[tuple[int, list[Request]]]:
    """Yield each level at which the claimant has rivals, with the requests of the one that holds most."""
    for level in LEVELS:
        own, priority = claimant.callers[level], claimant.priorities[level]
        rivals = [
            each for each in holders if each.callers[level] is not own and each.priorities[level] >= priority
        ]
        if rivals:
            richest = max((each.callers[level] for each in rivals), key=held)
            yield level, [each for each in rivals if each.callers[level] is richest]
        holders = [each for each in holders if each.callers[level] is own]


def possible_claimants(
    claimants: Iterable[Request], holders: Sequence[Request], held: Held
) -> Iterator[Request]:
    """Leave out those who can have no `victim_by_count`, which is far quicker than looking for each one's."""
    most = [max(map(held, {each.callers[level] for each in holders}), default=0) for level in LEVELS]
    return (
        each
        for each in claimants
        if any(most[level] >= held(each.callers[level]) + _LEAD for level in LEVELS)
    )


def victim_by_count(claimant: Request, holders: Sequence[Request], held: Held) -> Request | None:
    for level, rivals in richest_rivals(claimant, holders, held):
        if held(rivals[0].callers[level]) >= held(claimant.callers[level]) + _LEAD:
            return most_expendable(rivals, held, spares_only_streams=True)
    return None


def most_expendable(requests: Sequence[Request], held: Held, *, spares_only_streams: bool = False) -> Request:
    """Choose among one caller's requests. What is not streaming goes first, and then the worst priority."""

    def expendability(request: Request) -> tuple[float, ...]:
        _, relayed, user = request.callers
        _, among_relayed, own = request.priorities
        disuse = request.paused, not request.wants_round, request.generated == 0
        is_spared = spares_only_streams and user.seats.count == 1
        return *disuse, not is_spared, among_relayed, held(relayed), own, held(user), request.arrival

    return max(requests, key=expendability)
