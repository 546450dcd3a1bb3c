"""What rank 0 tells an agent: the `tf-actor worker` process that runs one rank's worker for it."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from tf_actor.protocol.families.table_source import TableSource

PULSE_SECONDS = 0.5
SILENT_PULSES = 8
"""Either end gives the other up after this many. Counting pulses, not seconds, forgives its own stalls."""


class Pulse(Struct, frozen=True, tag=True):
    """An agent sends this heartbeat, and rank 0 echoes it."""


class Welcome(Struct, frozen=True, tag=True):
    """The answer to a `Join`: fetch this checkpoint."""

    model: str
    revision: str | None
    tables: TableSource | None = None
    stand_in: dict[str, bytes] | None = None
    """If set, the weights are random. These files, by name, take the checkpoint's place, and nothing is fetched."""
    drafter: tuple[str, str | None] | None = None
    """This is the name and the revision of `--draft-model`."""


class NodeFolders(NamedTuple):
    """These are where a node has what a `Welcome` names."""

    model: Path
    tables: TableSource | None = None
    drafter: Path | None = None


class Launch(Struct, frozen=True, tag=True):
    life: int
    """Counts the starts of the group of workers, so that a survivor of an earlier one is ignored."""


class Halt(Struct, frozen=True, tag=True):
    """Kill the worker, and wait for the next `Launch`."""


class Dismiss(Struct, frozen=True, tag=True):
    """Exit. Every version must go on reading this, since it is how a mismatch is explained."""

    problem: str = ""


ToAgent = Pulse | Welcome | Launch | Halt | Dismiss
