"""Traffic to replay, on a simulated machine or on a server, and what comes of it.

A trace has no text. Each prompt is a few passages of one endless imaginary text, given as ranges of positions
in it. Prompts that begin with the same positions share a prefix, and any other two passages differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass


class Text:
    """It hands out passages that no prompt has had yet."""

    def __init__(self) -> None:
        self._end = 0

    def fresh(self, tokens: int) -> range:
        self._end += tokens
        return range(self._end - tokens, self._end)


@dataclass(frozen=True)
class Turn:
    passages: tuple[range, ...]
    output_tokens: int
    wait: float
    """It is sent this many seconds after the turns in `after` have ended, or else after the replay began."""
    after: tuple[int, ...] = ()
    """These are indices of earlier turns in the same conversation."""

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.passages))

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class Conversation:
    caller: str
    kind: str
    turns: Sequence[Turn]


@dataclass(frozen=True)
class Served:
    """What the sender of one turn saw. Times are seconds since the replay began."""

    conversation: Conversation
    sent_at: float
    ended_at: float
    arrivals: Sequence[float] = ()
    """A turn that was refused has none."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    """It is None if the server does not say."""
