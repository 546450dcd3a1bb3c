"""A simulated learned drafter. It is right as often as it is told to be, and checks what it is asked to read."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tf_actor.actors.simulator.violations import require
from tf_actor.protocol.families.drafting import MOST_BLOCK_ROWS, TRAIL_ROWS, Seating
from tf_actor.protocol.messages.to_worker import NO_GUESS, Reading, Round, Rows


@dataclass(frozen=True)
class DrafterModel:
    acceptance: float
    """A guess is right with this chance, if those before it are."""
    per_pass: float
    per_row: float

    def seconds(self, readings: list[Reading]) -> float:
        passes, rows = (
            max(1, *(each.guesses for each in readings)),
            sum(each.count + each.guesses for each in readings),
        )
        return passes * self.per_pass + rows * self.per_row


class SimulatedDrafter:
    def __init__(self, model: DrafterModel, seating: Seating, seed: int) -> None:
        self.model, self._seating, self._rng = model, seating, random.Random(f"drafter {seed}")
        self._seats: dict[int, Reading] = {}
        """Each has what it holds rightly, as if that had been one reading."""
        self._trails: dict[int, dict[int, int]] = {}
        """For each slot, this has the position in each place."""

    def open(self, slot: int) -> None:
        self._trails[slot] = {}
        self._seats = {seat: held for seat, held in self._seats.items() if held.slot != slot}

    def note_rows(self, rows: Rows) -> None:
        """These have passed the target's last layer."""
        positions = range(rows.start, rows.start + rows.count)
        self._trails[rows.slot].update((at % TRAIL_ROWS, at) for at in positions)

    def fill_in(self, task: Round, foresee: Callable[[Rows], list[int]]) -> Round:
        """`foresee` returns the tokens that follow a group's first."""
        readings = {each.slot: each for each in task.readings}
        require(len({each.seat for each in task.readings}) == len(task.readings), "streams share no seat")
        require(
            sum(each.count for each in task.readings) <= self._seating.rows, "the drafter's rows have room"
        )
        groups = []
        for rows in task.groups:
            if reading := readings.get(rows.slot):
                rows = self._guess(self._read(reading, rows), rows, foresee)
            require(NO_GUESS not in rows.draft, "every blank in a draft is filled in")
            groups.append(rows)
        return replace(task, groups=groups)

    def _read(self, reading: Reading, rows: Rows) -> Reading:
        seating, held = self._seating, self._seats.get(reading.seat)
        goes_on = held and (held.slot, held.origin, held.end) == (reading.slot, reading.origin, reading.start)
        require(reading.start == reading.origin or goes_on, "a reading goes on from what its seat holds")
        require(reading.count > 0 and reading.end <= rows.start + 1, "the drafter reads only known tokens")
        fits = reading.end - reading.origin + MOST_BLOCK_ROWS <= seating.positions
        require(fits and reading.seat < seating.seats, "a seat has room")
        if seating.drafting.taps:
            trail, before = self._trails[reading.slot], range(reading.start - 1, reading.end - 1)
            require(
                all(trail.get(at % TRAIL_ROWS) == at for at in before),
                "a head reads only what the trail holds",
            )
        self._seats[reading.seat] = reading
        return reading

    def _guess(self, reading: Reading, rows: Rows, foresee: Callable[[Rows], list[int]]) -> Rows:
        if not reading.guesses:
            return rows
        require(
            (reading.end, reading.guesses) == (rows.start + 1, len(rows.draft)),
            "guesses follow the last token",
        )
        truth, right = foresee(rows), 0
        while right < min(len(truth), reading.guesses) and self._rng.random() < self.model.acceptance:
            right += 1
        if self._seating.keeps_guesses:
            self._seats[reading.seat] = replace(
                reading, count=reading.count + min(right, reading.guesses - 1)
            )
        wrong = int(truth[right : right + 1] == [0])
        return rows.with_guesses(truth[:right] + [wrong] * (reading.guesses - right))
