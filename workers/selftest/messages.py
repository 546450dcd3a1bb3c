"""What `tf-actor selftest` and the processes that run its checks tell each other, as lines of JSON."""

from typing import Any, Literal

from msgspec import Struct

CANNOT_MEET = 3
"""The exit status of a rank whose first collective failed."""

Status = Literal["passed", "failed", "skipped"]


class Setup(Struct, frozen=True):
    """A process's argument. It then reads the name of a case from each line, and answers with an `Outcome`."""

    stage: str
    device: Literal["cpu", "cuda"]
    folder: str
    """Where the checkpoints are kept from one stage to the next."""
    rank: int = 0
    ranks: int = 1
    store: str = ""
    """The file through which the ranks find each other."""
    shares_gpu: bool = False
    """Whether all the ranks use the first GPU, for want of more."""


class Outcome(Struct, frozen=True):
    case: str
    status: Status
    detail: str = ""
    figures: dict[str, Any] = {}
    seconds: float = 0.0
