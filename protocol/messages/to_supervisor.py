"""What workers, agents and the other actors tell the supervisor."""

from typing import Any

from msgspec import Struct

from tf_actor.protocol.messages.to_agent import Pulse
from tf_actor.protocol.tiers import Storage


class Hello(Struct, frozen=True, tag=True):
    rank: int
    life: int
    store_port: int = 0
    """Worker 0 listens here, so that the workers can find each other."""


class Connected(Struct, frozen=True, tag=True):
    """The worker can exchange tensors with the others."""


class Loading(Struct, frozen=True, tag=True):
    stage: str
    done: int
    total: int


class Loaded(Struct, frozen=True, tag=True):
    pages_that_fit: int
    drafter_problem: str = ""
    """This says why the planned drafter is not used."""


class Allocated(Struct, frozen=True, tag=True):
    """The pages are made, and every kernel is compiled."""

    warning: str | None = None
    storage: tuple[Storage, ...] = ()
    storage_notes: tuple[str, ...] = ()
    """They are for the log."""


class Failed(Struct, frozen=True, tag=True):
    """The last words of a worker or an agent."""

    message: str
    lost_peer: bool = False
    """Whether a collective failed, which is most likely another rank's doing."""
    is_final: bool = False
    """Whether an agent has found what no restart may get past."""


class Join(Struct, frozen=True, tag=True):
    """An agent repeats this until it is answered. Every version must go on reading it."""

    rank: int
    versions: dict[str, str]
    settings: dict[str, Any]
    """It sends only those that its operator gave it. The rest are rank 0's to choose."""


class Fetched(Struct, frozen=True, tag=True):
    fingerprint: dict[str, str]


class Exited(Struct, frozen=True, tag=True):
    life: int
    how: str


class Farewell(Struct, frozen=True, tag=True):
    """An agent has read its `Dismiss`, and ends in good order."""


class Shutdown(Struct, frozen=True, tag=True):
    cause: str
    drain: bool = True
    is_failure: bool = False
    """A failure lets open requests finish, and then ends the server with an error."""


FromWorker = Hello | Connected | Loading | Loaded | Allocated | Failed
FromAgent = Join | Pulse | Loading | Fetched | Exited | Failed | Farewell
