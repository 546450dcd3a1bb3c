"""Choosing the drafts that a decode round checks: those that raise its expected tokens per second."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.drafting import Drafter, NgramDrafter
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.2  # The next round cannot be queued behind one with drafts, and chances are only estimates.

Drafts = dict[Request, tuple[int, ...]]


class _Guess(NamedTuple):
    request: Request
    token: int
    chance: float
    """This is the probability that the guess yields one more token."""


class Speculation:
    def __init__(self, settings: SchedulerSettings, machine: Machine, costs: CostModel) -> None:
        self._settings, self._machine, self._costs = settings, machine, costs
        self.drafters: dict[Request, Drafter] = {}
        self.drafted = self.accepted = 0

    def open(self, request: Request) -> None:
        if self._settings.speculate and request not in self.drafters:
            self.drafters[request] = NgramDrafter(request.packed_tokens())

    def note_draft(self, rows: Rows, accepted: int) -> None:
        self.drafted += len(rows.draft)
        self.accepted += accepted

    def choose(self, streams: Sequence[Request], most_seconds: float, spare_pages: int) -> Drafts:
        """A draft never causes an eviction: it takes a new page only if every stream could have one."""
        may_grow = spare_pages >= 2 * len(streams)
        guesses = [
            guess
            for each in streams
            if each in self.drafters
            for guess in _guesses(each, self.drafters[each], may_grow)
        ]
        if not guesses:
            return {}

        def seconds_of(drafts: Drafts) -> float:
            rows = (Rows.of_round(each.slot, each.planned, drafts.get(each, ())) for each in streams)
            return self._costs.seconds(self._machine.round_work(rows))

        drafts: Drafts = {}
        tokens, seconds = float(len(streams)), seconds_of(drafts)
        plain_rate = tokens / seconds
        guesses.sort(key=lambda guess: -guess.chance)
        for request, token, chance in guesses[: self._settings.draft_rows]:
            longer = drafts | {request: (*drafts.get(request, ()), token)}
            longer_seconds = seconds_of(longer)
            if longer_seconds > most_seconds or (tokens + chance) / longer_seconds <= tokens / seconds:
                break
            drafts, tokens, seconds = longer, tokens + chance, longer_seconds
        return drafts if tokens / seconds >= _LEAST_GAIN * plain_rate else {}


def _guesses(request: Request, drafter: Drafter, may_grow: bool) -> Iterator[_Guess]:
    """The likeliest comes first. Those for draws that are still in flight must be right too, but take no row."""
    in_flight = request.planned + 1 - request.length
    room = min(LONGEST_DRAFT, request.final_length - request.planned - 2)
    if not may_grow:
        room = min(room, -(request.planned + 1) % PAGE_TOKENS)
    chance = 1.0
    for index, (token, own_chance) in enumerate(islice(drafter.guesses(), in_flight + room)):
        chance *= own_chance
        if chance < _LEAST_CHANCE:
            return
        if index >= in_flight:
            yield _Guess(request, token, chance)
