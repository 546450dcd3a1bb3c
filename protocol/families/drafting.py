"""What a learned drafter declares. Its guesses decide only how much work a round does, never a token.

A drafter keeps state for a few streams, each in a *seat*, and apart from the KV cache. A seat holds only a recent
stretch of its stream, from an *origin* on, and counts positions from there. So a cache hit, a pause or a crash needs
nothing of it: the stream takes a seat afresh, and the drafter reads its last tokens again.

A *head* also reads what some of the target's layers gave for the position before each token. The workers keep the
last `TRAIL_ROWS` of those for every slot.
"""

from msgspec import Struct

from tf_actor.protocol.families.state import LONGEST_DRAFT
from tf_actor.protocol.settings import SchedulerSettings

TRAIL_ROWS = 256
MOST_BLOCK_ROWS = 32

_SEAT_POSITIONS = 2048
_MOST_ROWS = 256
# A model's seat is large, and with more streams a round has no rows to spare.
_MODEL_SEATS, _HEAD_SEATS = 8, 32
_MODEL_LOOKBACK, _HEAD_LOOKBACK = 512, 160


class Block(Struct, frozen=True):
    """A drafter that guesses in one pass takes a block of rows: the stream's last token, and then masks."""

    rows: int
    mask_token: int
    first_guess: int
    """This row guesses the next token, and each later row one more."""
    markov_rank: int = 0
    """If this is set, a product of this rank adds to each guess's logits what the token before it suggests."""


class Drafting(Struct, frozen=True):
    """The defaults are those of a plain model, which reads only tokens."""

    taps: tuple[int, ...] = ()
    """A head reads the outputs of these layers of the target."""
    tap_width: int = 0
    block: Block | None = None

    @property
    def longest(self) -> int:
        """It guesses at most so many tokens in a round."""
        return min(LONGEST_DRAFT, self.block.rows - self.block.first_guess) if self.block else LONGEST_DRAFT

    @property
    def lookback(self) -> int:
        """A new seat starts with at most so many tokens."""
        return _HEAD_LOOKBACK if self.taps else _MODEL_LOOKBACK

    @property
    def most_unread(self) -> int:
        """A seat that falls further behind its stream starts afresh. Guesses overwrite the oldest of a trail."""
        return TRAIL_ROWS - LONGEST_DRAFT - 1 if self.taps else 2 * _MODEL_LOOKBACK


class Seating(Struct, frozen=True):
    """The room that the workers make for a drafter."""

    drafting: Drafting
    seats: int
    positions: int
    """Each seat has so many. The last `MOST_BLOCK_ROWS` are only for guesses."""
    rows: int
    """A round's readings have at most so many rows in all."""
    keeps_guesses: bool
    """Whether a guess that was accepted has been read already."""


def seating_for(
    drafting: Drafting, limits: SchedulerSettings, context: int, is_recurrent: bool = False
) -> Seating | None:
    """There is none if the limits leave no rows for guesses. `is_recurrent` is about the drafter's own state."""
    rows = min(_MOST_ROWS, limits.max_num_batched_tokens)
    wanted = _HEAD_SEATS if drafting.taps else _MODEL_SEATS
    seats = min(
        wanted, limits.streams, limits.draft_rows, rows // (drafting.block.rows if drafting.block else 2)
    )
    positions = min(_SEAT_POSITIONS, context + MOST_BLOCK_ROWS)
    return Seating(drafting, seats, positions, rows, not (drafting.taps or is_recurrent)) if seats else None
