"""Planning the learned drafter's part of a round: whose tokens it reads, and how many it guesses for each.

First comes the plan that would give the most tokens a second if the drafter had read everything. What it has yet to
read of a stream is an investment, which is made if the rest of that reply is likely to repay it. Reading is spread
over as many rounds as the time allows.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from msgspec.structs import replace

from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.drafts.seats import DrafterSeats, drafting_work
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.drafting import Seating
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.to_worker import NO_GUESS, Reading

Drafts = dict[Request, tuple[int, ...]]
Readings = dict[Request, Reading]

_HOPED_ACCEPTANCE = 0.75
# Each token keeps this share of what a reply, or all replies, have taught.
_MEMORY, _LONG_MEMORY = 0.99, 0.999
# These count as so many guesses, so that a few unlucky ones do not stop a good drafter.
_PRIOR_WEIGHT, _HOPE_WEIGHT = 12.0, 10.0
# Starting asks for more, or an error in an estimate would have prompts read for nothing.
_GAIN_TO_START, _GAIN_TO_GO_ON = 1.12, 1.05
# The device waits so long for the next round, which cannot be queued behind drafts.
_HANDOVER_SECONDS = 0.001
_REMEMBERED_REPLIES, _FIRST_LENGTH = 15, 20  # Until some have ended, a reply is expected to be short.
_USUAL_ROWS = 2  # A drafter that keeps up reads about so many tokens of a stream in each round.


@dataclass
class _Record:
    """A guess counts only if those before it were right. Old results fade, so a drafter is tried again in time."""

    hits: float = 0.0
    tries: float = 0.0

    def chance(self, prior: float, weight: float) -> float:
        return (self.hits + weight * prior) / (self.tries + weight)

    def note(self, guesses: int, accepted: int) -> None:
        self.hits, self.tries = self.hits + accepted, self.tries + min(guesses, accepted + 1)

    def fade(self, share: float) -> None:
        self.hits, self.tries = share * self.hits, share * self.tries


class Occasion(NamedTuple):
    """This is the next round, as it would be without the learned drafter."""

    rooms: Mapping[Request, int]
    """Every stream is here, with the most guesses that it may have."""
    drafts: Drafts
    yields: Mapping[Request, float]
    """Each of those drafts is expected to give so many more tokens."""
    seconds_with: Callable[[Drafts], float]
    most_seconds: float
    most_guesses: int


class _Plan(NamedTuple):
    guesses: dict[Request, int]
    rate: float


class LearnedDrafts:
    def __init__(self, seating: Seating, cost: CostModel) -> None:
        self._seating, self._cost, self._seats = seating, cost, DrafterSeats(seating)
        self._overall = _Record()
        self._records: dict[Request, _Record] = {}
        self._lengths, self._usual_length = deque[int](maxlen=_REMEMBERED_REPLIES), _FIRST_LENGTH

    def note_end(self, request: Request) -> None:
        self._records.pop(request, None)
        self._seats.vacate(request)
        if request.generated > 1:
            self._lengths.append(request.generated)
            self._usual_length = median_low(self._lengths)

    def note_token(self, request: Request) -> None:
        self._overall.fade(_LONG_MEMORY)
        if record := self._records.get(request):
            record.fade(_MEMORY)

    def note_verdict(self, request: Request, guesses: int, accepted: int) -> None:
        self._overall.note(guesses, accepted)
        self._records.setdefault(request, _Record()).note(guesses, accepted)
        self._seats.note_verdict(request, guesses, accepted)

    def note_time(self, readings: Sequence[Reading], seconds: float) -> None:
        self._cost.correct(drafting_work(self._seating, readings), seconds)

    def seconds(self, readings: Iterable[Reading]) -> float:
        return self._cost.seconds(drafting_work(self._seating, readings))

    def _chance(self, request: Request) -> float:
        prior = self._overall.chance(_HOPED_ACCEPTANCE, _HOPE_WEIGHT)
        return self._records[request].chance(prior, _PRIOR_WEIGHT) if request in self._records else prior

    def wanted_guesses(self, occasion: Occasion) -> dict[Request, int]:
        """Return none if the drafter does not pay."""
        seconds = occasion.seconds_with(occasion.drafts)
        rate = (len(occasion.rooms) + sum(occasion.yields.values())) / seconds
        streams = sorted(
            (each for each, room in occasion.rooms.items() if room > 0),
            key=lambda each: (each not in self._seats, -self._chance(each)),
        )[: self._seating.seats]
        gain = _GAIN_TO_GO_ON if any(each in self._seats for each in streams) else _GAIN_TO_START
        while plan := self._best(streams, occasion, gain * rate):
            saving, spare = 1 / rate - 1 / plan.rate, occasion.most_seconds - seconds
            repaying = [each for each in plan.guesses if self._repays(each, saving, spare)]
            if len(repaying) == len(plan.guesses):
                return plan.guesses
            streams = repaying
        return {}

    def _best(self, streams: Sequence[Request], occasion: Occasion, least_rate: float) -> _Plan | None:
        best = _Plan({}, 0.0)
        for length in range(1, self._seating.drafting.longest + 1):
            if not (yields := self._yields(streams, length, occasion)):
                continue
            guesses = {each: min(length, occasion.rooms[each]) for each in yields}
            usual = {each: self._usual_reading(each, count) for each, count in guesses.items()}
            seconds = self._round_seconds(usual, occasion)
            rate = (len(occasion.rooms) + sum({**occasion.yields, **yields}.values())) / (
                seconds + _HANDOVER_SECONDS
            )
            if seconds > occasion.most_seconds or rate <= best.rate:
                break
            best = _Plan(guesses, rate)
        return best if best.rate >= least_rate else None

    def _yields(self, streams: Sequence[Request], length: int, occasion: Occasion) -> dict[Request, float]:
        """Return the further tokens that drafts of this length give, where they beat the stream's own and have rows."""
        yields, rows = {}, occasion.most_guesses - sum(map(len, occasion.drafts.values()))
        for each in streams:
            count, chance = min(length, occasion.rooms[each]), self._chance(each)
            expected, more = (
                sum(chance**at for at in range(1, count + 1)),
                count - len(occasion.drafts.get(each, ())),
            )
            if expected > occasion.yields.get(each, 0.0) and more <= rows:
                yields[each], rows = expected, rows - more
        return yields

    def _usual_reading(self, request: Request, guesses: int) -> Reading:
        unread = self._seats.unread(request)
        count = min(unread.count, _USUAL_ROWS)
        return replace(unread, start=unread.end - count, count=count, guesses=guesses)

    def _repays(self, request: Request, seconds_a_token: float, spare_seconds: float) -> bool:
        """A reply should last as long as most do, or as long again as it has. It gains only once it has been read."""
        expected = max(self._usual_length - request.generated, request.generated)
        horizon = min(request.final_length - request.length, expected)
        backlog = self.seconds([self._seats.unread(request)]) - self.seconds(
            [self._usual_reading(request, 0)]
        )
        return spare_seconds > 0 and backlog <= (horizon - backlog / spare_seconds) * seconds_a_token

    def _round_seconds(self, readings: Readings, occasion: Occasion) -> float:
        return occasion.seconds_with(with_blanks(occasion.drafts, readings)) + self.seconds(readings.values())

    def _fits(self, readings: Readings, occasion: Occasion) -> bool:
        return (
            sum(each.count for each in readings.values()) <= self._seating.rows
            and sum(map(len, with_blanks(occasion.drafts, readings).values())) <= occasion.most_guesses
            and self._round_seconds(readings, occasion) <= occasion.most_seconds
        )

    def start(self, guesses: Mapping[Request, int], occasion: Occasion) -> Readings:
        """Return this round's readings, with as many of the wanted guesses as there is time for."""
        unread = {each: self._seats.unread(each) for each in guesses}
        readings = self._guessing(unread, guesses, occasion) or self._catching_up(unread, guesses, occasion)
        return {each: self._seats.take(each, reading, guesses) for each, reading in readings.items()}

    def _guessing(self, unread: Readings, guesses: Mapping[Request, int], occasion: Occasion) -> Readings:
        """Return none unless there is time to read all of these, and to guess for each."""
        shortened = (
            {each: replace(reading, guesses=min(most, guesses[each])) for each, reading in unread.items()}
            for most in range(max(guesses.values()), 0, -1)
        )
        return next((each for each in shortened if self._fits(each, occasion)), {})

    def _catching_up(self, unread: Readings, guesses: Mapping[Request, int], occasion: Occasion) -> Readings:
        """Streams that have kept up guess on, in half of the spare time. Then the shortest backlogs go first."""
        kept_up = {each: reading for each, reading in unread.items() if reading.count <= LONGEST_DRAFT + 1}
        half = (occasion.seconds_with(occasion.drafts) + occasion.most_seconds) / 2
        readings = self._guessing(kept_up, guesses, occasion._replace(most_seconds=half))
        behind = (each for each in unread.items() if each[0] not in readings)
        for request, whole in sorted(behind, key=lambda each: each[1].count):

            def is_too_much(count: int, request: Request = request, whole: Reading = whole) -> bool:
                return not self._fits(readings | {request: replace(whole, count=count)}, occasion)

            if not (count := bisect_right(range(1, whole.count + 1), False, key=is_too_much)):
                break
            readings[request] = replace(whole, count=count)
        return readings


def with_blanks(drafts: Drafts, readings: Readings) -> Drafts:
    """The workers fill in the drafts of the streams for which the drafter guesses."""
    return drafts | {
        each: (NO_GUESS,) * reading.guesses for each, reading in readings.items() if reading.guesses
    }
