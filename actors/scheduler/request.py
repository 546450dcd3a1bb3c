"""A request as the scheduler sees it: one progress counter serves prefill and decode."""

import sys
from array import array
from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

from tf_actor.actors.scheduler.drafting import Drafter
from tf_actor.protocol.messages.generation import Generation, page_marks
from tf_actor.protocol.messages.to_admin import MissCause, RequestState, RequestStatus
from tf_actor.protocol.messages.to_worker import HELD_TILES, ReadAhead
from tf_actor.protocol.pages import KEY_BYTES, PAGE_TOKENS, TOKEN_BYTES, chain_keys, pages_for

Size = Literal["short", "medium", "long"]
"""Of the part of a prompt that is not cached."""

_NEXT_STATES: dict[RequestState, tuple[RequestState, ...]] = {
    "queued": ("prefill", "ended"),
    "prefill": ("decode", "queued", "ended"),  # back to the queue when evicted
    "decode": ("queued", "ended"),
    "ended": (),
}


@dataclass(eq=False)
class Caller:
    """What fairness remembers of a caller, for as long as it has a request."""

    requests: int = 0
    queued: int = 0
    last_turn: int = 0
    service: float = 0.0
    """Seconds of prefill received, on a scale shared by the callers now in prefill."""


class Request:
    def __init__(self, generation: Generation, caller: Caller, arrival: int, now: float) -> None:
        self.generation, self.caller, self.arrived_at = generation, caller, now
        self.seniority = generation.priority, arrival
        """The lower, the longer it keeps its memory."""
        self.state: RequestState = "queued"
        self.paused = False
        self.turn = 0
        self.size: Size = "short"

        self.length = generation.token_count
        """Tokens known so far."""
        self._generated = array("i")
        self._keys = generation.page_keys

        self.run = 0
        """Counts admissions. Results of an earlier run are dropped, and computed again."""
        self.slot = -1
        self.prefill_end = self.length
        self.planned = 0
        """Positions that will have passed every layer once the tasks sent so far have run."""
        self.tables: list[list[int]] = []
        """Pages, for each cache group."""
        self.mapped = 0
        """Leading table entries that the workers know."""
        self.published = 0
        """Leading table entries that are in the prefix cache."""
        self.passed = 0
        """Leading table entries that the window has passed."""
        self.branch = 0
        """Where it leaves the sequences that were cached when it was admitted, on a model with a window."""
        self.encoded = 0
        """One past the last tile whose encoding has been sent in full."""
        self.awaited_grammar: int | None = None
        """The ticket of its `Open`, while the workers compile its grammar."""
        self.read_until = sys.maxsize
        """Rows before this position need nothing more from the disk."""
        self.awaited_read: ReadAhead | None = None

        self.drafter: Drafter | None = None
        self.drafted = 0
        """How many of the planned positions are guesses in flight."""

        self.scored = 0
        """Leading rows of the prompt whose scores have been delivered."""
        self.prefilled = 0
        self.cached = 0
        self.last_token_at: float | None = None
        self.excuse: MissCause | None = None

        self.opened_before = 0
        """The first task sent after its slot was opened."""
        self.strikes = 0
        self.suspect_until = 0

    def move_to(self, state: RequestState) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.state} -> {state}"
        self.state = state

    @property
    def generated(self) -> int:
        return self.length - self.generation.prompt_length

    @property
    def final_length(self) -> int:
        return self.generation.prompt_length + self.generation.max_tokens

    @property
    def is_scoring(self) -> bool:
        return self.generation.sampling.score_prompt and self.generated == 0

    @property
    def starting_pages(self) -> int:
        """Room for its tokens and a page's worth more, so that an admission always buys progress."""
        return pages_for(min(self.length + PAGE_TOKENS, self.final_length - 1))

    @property
    def wants_round(self) -> bool:
        """Whether it can use a token beyond those in flight."""
        return (
            self.state == "decode" and not self.paused and self.planned - self.drafted + 1 < self.final_length
        )

    @property
    def can_prefill(self) -> bool:
        """Whether the workers could start on its next row without waiting."""
        return self.awaited_grammar is None and self.planned < self.read_until

    @property
    def _first_unread_tile(self) -> int:
        return bisect_right(self.generation.tiles, self.planned, key=lambda tile: tile.end)

    @property
    def next_tile(self) -> int:
        """The first that is needed and not encoded."""
        return max(self.encoded, self._first_unread_tile) if self.generation.tiles else 0

    @property
    def encoded_until(self) -> int:
        """Rows before this position need no more encoding."""
        return self._position_of_tile(self.next_tile)

    @property
    def longest_chunk(self) -> int:
        """A slot must hold all the tiles that a chunk reads, and all its Engram rows."""
        return (
            min(self._position_of_tile(self._first_unread_tile + HELD_TILES), self.read_until) - self.planned
        )

    def _position_of_tile(self, index: int) -> int:
        tiles = self.generation.tiles
        return tiles[index].position if index < len(tiles) else self.prefill_end

    def packed_tokens(self) -> bytes:
        return self.generation.tokens + self._generated.tobytes()

    def append(self, token: int) -> None:
        self._generated.append(token)
        self.length += 1
        if self.length % PAGE_TOKENS == 0:
            size = PAGE_TOKENS * TOKEN_BYTES
            page = (self.generation.tokens[-size:] + self._generated[-PAGE_TOKENS:].tobytes())[-size:]
            tiles = self.generation.tiles[-PAGE_TOKENS:]  # some may start in the prompt's unfilled page
            mark = page_marks(tiles).get(self.length // PAGE_TOKENS - 1, b"")
            self._keys += chain_keys(self._keys[-KEY_BYTES:], page, {0: mark})

    def page_key(self, index: int) -> bytes:
        return self._keys[(index + 1) * KEY_BYTES : (index + 2) * KEY_BYTES]

    @property
    def reusable_pages(self) -> int:
        """The last token is always computed: its row gives the next one's logits. So is a row yet to be scored."""
        return (self.scored if self.is_scoring else self.length - 1) // PAGE_TOKENS

    def status(self, now: float) -> RequestStatus:
        prompt = self.generation.prompt_length
        return RequestStatus(
            id=self.generation.id,
            state=self.state,
            prompt_tokens=prompt,
            prefilled_tokens=min(self.prefilled, prompt),
            cached_tokens=self.cached,
            generated_tokens=self.generated,
            priority=self.generation.priority,
            paused=self.paused,
            age_seconds=now - self.arrived_at,
        )
