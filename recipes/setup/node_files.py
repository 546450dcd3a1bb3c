"""Brings the files of the model that rank 0 serves onto one node, be it rank 0's own or an agent's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tf_actor.protocol.messages.to_agent import NodeFolders, Welcome
from tf_actor.protocol.messages.to_supervisor import Loading
from tf_actor.protocol.system.folders import remake
from tf_actor.recipes.setup.drafter import fetch_drafter
from tf_actor.recipes.setup.dummy import write_stand_in
from tf_actor.recipes.setup.engram import DOWNLOADING_TABLES, fetch_tables
from tf_actor.recipes.setup.fetching import fetch_checkpoint

_DOWNLOADING = "Downloading the model (MB)"
_DOWNLOADING_DRAFTER = "Downloading the draft model (MB)"


@dataclass(frozen=True)
class NodeFiles:
    runtime_dir: Callable[[], Path]
    """It is called only for random weights, whose tokenizer is written there."""
    own_folder: str | None = None
    own_tables: str | None = None
    own_drafter: str | None = None
    """Nothing is downloaded for a folder that the operator has named on this node."""

    def fetch(self, wanted: Welcome, on_progress: Callable[[Loading], None]) -> NodeFolders:
        def report(stage: str, *done_and_total_bytes: int) -> None:
            on_progress(Loading(stage, *(math.ceil(size / 1_000_000) for size in done_and_total_bytes)))

        if wanted.stand_in:
            remake(self.runtime_dir())  # a restart may find it cleaned away
            return NodeFolders(write_stand_in(wanted.stand_in, self.runtime_dir()))
        folder = self.own_folder or fetch_checkpoint(
            wanted.model, wanted.revision, partial(report, _DOWNLOADING)
        )
        if tables := wanted.tables:
            tables_folder = self.own_tables or fetch_tables(tables, partial(report, DOWNLOADING_TABLES))
            tables = replace(tables, folder=str(tables_folder))
        drafter = None
        if wanted.drafter:
            downloading = partial(report, _DOWNLOADING_DRAFTER)
            drafter = Path(self.own_drafter or fetch_drafter(*wanted.drafter, downloading))
        return NodeFolders(Path(folder), tables, drafter)
