"""What the gateway, the admin actor and the workers tell the coordinator."""

from typing import Literal

from msgspec import Struct

from tf_actor.protocol.messages.generation import Generation, SampledToken
from tf_actor.protocol.messages.to_admin import EngineOperation


class Submit(Struct, frozen=True, tag=True):
    generation: Generation


class Cancel(Struct, frozen=True, tag=True):
    """End a generation in any phase. One that has already ended is ignored."""

    id: str
    is_answered: bool = False
    """Whether its reply is whole, as after a stop string. It then counts as stopped."""


class Pause(Struct, frozen=True, tag=True):
    """Leave a stream out of decode rounds, or take it back in. Tokens in flight still arrive."""

    id: str
    paused: bool


class TaskDone(Struct, frozen=True, tag=True):
    task: int
    seconds: float
    """The task took this long on the device."""
    tokens: tuple[tuple[SampledToken, ...], ...] = ()
    """A task that passes the last layer has zero or more tokens for each row group. Any other has no entry."""
    failures: dict[int, str] = {}
    """This says, by slot, why a grammar cannot go on. That slot's token is void."""
    drafting_seconds: float = 0.0
    """The drafter took so many of the seconds."""


class Moved(Struct, frozen=True):
    """How far a `Save` or a `Restore` got."""

    entries: int
    """So many were done, from the first."""
    seconds: float = 0.0
    trouble: Literal["", "lost", "stuck", "full"] = ""
    """The next entry is missing, damaged or cannot be written, or the tier does not answer, or has no room."""
    problem: str = ""
    """This is the same for the log."""
    skipped: frozenset[bytes] = frozenset()
    """A `Save` counts these among those done, but they were abandoned first, or were not there to be used."""


class Ready(Struct, frozen=True, tag=True):
    """The work with this ticket has ended, or is no longer wanted."""

    ticket: int
    moved: Moved | None = None


class Ask(Struct, frozen=True, tag=True):
    """An operator's question. The `Reply` to the admin actor carries the same ticket."""

    ticket: list[bytes]
    operation: EngineOperation


FromGateway = Submit | Cancel | Pause
Result = TaskDone | Ready
