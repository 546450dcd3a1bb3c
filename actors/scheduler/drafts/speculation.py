"""Choosing the drafts that a decode round checks: those that raise its expected tokens per second.

N-grams cost nothing to guess, so their drafts are chosen first. The learned drafter then takes over the streams
for which it does better.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

from tf_actor.actors.scheduler.cost import Costs
from tf_actor.actors.scheduler.drafts.learned import Drafts, LearnedDrafts, Occasion, with_blanks
from tf_actor.actors.scheduler.drafts.ngrams import NgramDrafter
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.messages.to_admin import DraftStats
from tf_actor.protocol.messages.to_worker import NO_GUESS, Reading, Rows
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.2  # The next round cannot be queued behind one with drafts, and chances are only estimates.
_FIRST_CONSTRAINED_DRAFT = 3
_REST_A_STREAM = 2


class _Guess(NamedTuple):
    request: Request
    token: int
    chance: float
    """This is the probability that the guess yields one more token."""


@dataclass
class _Stream:
    ngrams: NgramDrafter
    longest: int
    """Each guess takes a grammar's mask, whose time no cost model knows. So such drafts grow while they are on time."""


class Limits(NamedTuple):
    seconds: float
    learned_seconds: float
    """A round with the learned drafter may take so long. With 0, it is not used."""
    spare_pages: int
    is_idle: bool
    """Whether no task is in flight."""


class Speculation:
    def __init__(self, settings: SchedulerSettings, machine: Machine, costs: Costs) -> None:
        self._settings, self._machine, self._cost = settings, machine, costs.rounds
        self._streams: dict[Request, _Stream] = {}
        self.learned = (
            LearnedDrafts(machine.drafter, costs.drafting) if machine.drafter and costs.drafting else None
        )
        self.wants_learned = False
        """Whether the learned drafter paid when last asked. If so, the next round gets an idle device and its bound."""
        self._is_loaded = True
        self._resting = 0
        """For so many rounds it is not asked about. With many streams that takes time, which CPU workers lose."""
        self.stats = {"ngram": DraftStats()} | ({"learned": DraftStats()} if self.learned else {})

    def open(self, request: Request) -> None:
        if self._settings.speculate and request not in self._streams:
            longest = (
                LONGEST_DRAFT if request.generation.sampling.grammar is None else _FIRST_CONSTRAINED_DRAFT
            )
            self._streams[request] = _Stream(NgramDrafter(request.packed_tokens()), longest)

    def note_end(self, request: Request) -> None:
        self._streams.pop(request, None)
        self._resting = 0
        if self.learned:
            self.learned.note_end(request)

    def note_workers(self, has_drafter: bool) -> None:
        """New workers may have failed to load it."""
        self._is_loaded, self.wants_learned = has_drafter, False

    def note_token(self, request: Request, token: int, streams: int) -> None:
        if stream := self._streams.get(request):
            stream.ngrams.observe(token, streams)
        if self.learned:
            self.learned.note_token(request)

    def note_draft(self, request: Request, rows: Rows, accepted: int, was_late: bool) -> None:
        source, stream = "learned" if rows.draft[0] == NO_GUESS else "ngram", self._streams[request]
        self.stats[source] = self.stats[source].with_draft(len(rows.draft), accepted)
        if self.learned and source == "learned":
            self.learned.note_verdict(request, len(rows.draft), accepted)
        if request.generation.sampling.grammar is not None:
            stream.longest = (
                max(1, len(rows.draft) // 2) if was_late else min(LONGEST_DRAFT, stream.longest + 1)
            )

    def choose(self, streams: Sequence[Request], limits: Limits) -> tuple[Drafts, list[Reading]]:
        """A draft never causes an eviction: it takes a new page only if every stream could have one."""
        if not self._streams:
            return {}, []
        rooms = {each: self._room(each, limits.spare_pages >= 2 * len(streams)) for each in streams}
        seconds_with = partial(self._round_seconds, streams)
        drafts, yields = self._copies(rooms, seconds_with, limits.seconds)
        self._resting = max(0, self._resting - 1)
        if self._resting or not (self.learned and self._is_loaded and limits.learned_seconds):
            return drafts, []
        occasion = Occasion(
            rooms, drafts, yields, seconds_with, limits.learned_seconds, self._settings.draft_rows
        )
        guesses = self.learned.wanted_guesses(occasion)
        self._resting = 0 if guesses else _REST_A_STREAM * len(streams)
        is_ready, self.wants_learned = self.wants_learned and limits.is_idle, bool(guesses)
        readings = self.learned.start(guesses, occasion) if guesses and is_ready else {}
        return with_blanks(drafts, readings), [*readings.values()]

    def _room(self, request: Request, may_grow: bool) -> int:
        room = min(self._streams[request].longest, request.final_length - request.planned - 2)
        return room if may_grow else min(room, -(request.planned + 1) % PAGE_TOKENS)

    def _round_seconds(self, streams: Sequence[Request], drafts: Drafts) -> float:
        rows = (Rows.of_round(each.slot, each.planned, drafts.get(each, ())) for each in streams)
        return self._cost.seconds(self._machine.round_work(rows))

    def _copies(
        self, rooms: dict[Request, int], seconds_with: Callable[[Drafts], float], most_seconds: float
    ) -> tuple[Drafts, dict[Request, float]]:
        """Return the n-grams' drafts, and how many more tokens each is expected to give."""
        guesses = [guess for each, room in rooms.items() for guess in self._guesses(each, room)]
        drafts: Drafts = {}
        yields: dict[Request, float] = {}
        if not guesses:
            return drafts, yields
        tokens, seconds = float(len(rooms)), seconds_with(drafts)
        plain_rate = tokens / seconds
        guesses.sort(key=lambda guess: -guess.chance)
        for request, token, chance in guesses[: self._settings.draft_rows]:
            longer = drafts | {request: (*drafts.get(request, ()), token)}
            longer_seconds = seconds_with(longer)
            if longer_seconds > most_seconds or (tokens + chance) / longer_seconds <= tokens / seconds:
                break
            drafts, tokens, seconds = longer, tokens + chance, longer_seconds
            yields[request] = yields.get(request, 0.0) + chance
        return (drafts, yields) if tokens / seconds >= _LEAST_GAIN * plain_rate else ({}, {})

    def _guesses(self, request: Request, room: int) -> Iterator[_Guess]:
        """The likeliest comes first. Those for draws that are still in flight must be right too, but take no row."""
        in_flight, chance = request.planned + 1 - request.length, 1.0
        for index, (token, own_chance) in enumerate(
            islice(self._streams[request].ngrams.guesses(), in_flight + room)
        ):
            chance *= own_chance
            if chance < _LEAST_CHANCE:
                return
            if index >= in_flight:
                yield _Guess(request, token, chance)
