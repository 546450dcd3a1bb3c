"""Which streams the learned drafter has state for, and how far it has read each."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.drafting import MOST_BLOCK_ROWS, Block, Seating
from tf_actor.protocol.messages.to_worker import Reading


@dataclass
class _Seat:
    number: int
    run: int
    origin: int
    read: int
    """The tokens before this position have been read."""


class DrafterSeats:
    def __init__(self, seating: Seating) -> None:
        self._seating = seating
        self._held: dict[Request, _Seat] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._held

    def unread(self, request: Request) -> Reading:
        """Return what takes the drafter to the stream's last token. `take` gives it its seat."""
        seating, seat, end = self._seating, self._held.get(request), request.planned + 1
        if (
            seat
            and seat.run == request.run
            and end - seat.read <= seating.drafting.most_unread
            and end - seat.origin <= seating.positions - MOST_BLOCK_ROWS
        ):
            return Reading(request.slot, 0, seat.origin, seat.read, end - seat.read)
        first = request.computed_from + 1 if seating.drafting.taps else 0
        origin = max(first, end - seating.drafting.lookback)
        return Reading(request.slot, 0, origin, origin, end - origin)

    def take(self, request: Request, reading: Reading, keeping: Collection[Request]) -> Reading:
        """The reading will be sent. It may take the seat of any stream but those that are `keeping` theirs."""
        number = self._held[request].number if request in self._held else self._vacant(keeping)
        self._held[request] = _Seat(number, request.run, reading.origin, reading.end)
        return replace(reading, seat=number)

    def _vacant(self, keeping: Collection[Request]) -> int:
        if len(self._held) == self._seating.seats:
            return self._held.pop(next(each for each in self._held if each not in keeping)).number
        return min(set(range(self._seating.seats)) - {seat.number for seat in self._held.values()})

    def note_verdict(self, request: Request, guesses: int, accepted: int) -> None:
        """The drafter has read each of its guesses but the last."""
        if self._seating.keeps_guesses and request in self._held:
            self._held[request].read += min(accepted, guesses - 1)

    def vacate(self, request: Request) -> None:
        self._held.pop(request, None)


def drafting_work(seating: Seating, readings: Iterable[Reading]) -> tuple[float, ...]:
    """Return the terms of its cost: tasks, passes, rows read and guessed, `Work`'s pairs and keys, and draws."""
    block = seating.drafting.block
    longest = read = guessed = pairs = keys = draws = 0
    for each in readings:
        rows = (block.rows if block else each.guesses - 1) if each.guesses else 0
        longest, read, guessed = max(longest, each.guesses), read + each.count, guessed + rows
        pairs += (rows if block else rows + each.count) * (each.end - each.origin)
        keys += _passes(block, each.guesses) * (each.end - each.origin)
        draws += each.guesses
    return 1, _passes(block, longest), read, guessed, pairs, keys, draws


def _passes(block: Block | None, guesses: int) -> int:
    return min(1, guesses) if block else max(1, guesses)
