"""Brings the files of the model that rank 0 serves onto one node, be it rank 0's own or an agent's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tf_actor.protocol.families.table_source import TableSource
from tf_actor.protocol.messages.to_agent import Welcome
from tf_actor.protocol.messages.to_supervisor import Loading
from tf_actor.protocol.system.folders import remake
from tf_actor.recipes.setup.dummy import write_stand_in
from tf_actor.recipes.setup.engram import DOWNLOADING_TABLES, fetch_tables
from tf_actor.recipes.setup.fetching import fetch_checkpoint

_DOWNLOADING = "Downloading the model (MB)"


@dataclass(frozen=True)
class NodeFiles:
    runtime_dir: Callable[[], Path]
    """It is called only for random weights, whose tokenizer is written there."""
    own_folder: str | None = None
    own_tables: str | None = None
    """Nothing is downloaded for a folder that the operator has named on this node."""

    def fetch(
        self, wanted: Welcome, on_progress: Callable[[Loading], None]
    ) -> tuple[Path, TableSource | None]:
        """Return the checkpoint's folder, and the tables with their folder on this node."""

        def report(stage: str, *done_and_total_bytes: int) -> None:
            on_progress(Loading(stage, *(math.ceil(size / 1_000_000) for size in done_and_total_bytes)))

        if wanted.stand_in:
            remake(self.runtime_dir())  # a restart may find it cleaned away
            return write_stand_in(wanted.stand_in, self.runtime_dir()), None
        folder = self.own_folder or fetch_checkpoint(
            wanted.model, wanted.revision, partial(report, _DOWNLOADING)
        )
        if wanted.tables is None:
            return Path(folder), None
        tables_folder = self.own_tables or fetch_tables(wanted.tables, partial(report, DOWNLOADING_TABLES))
        return Path(folder), replace(wanted.tables, folder=str(tables_folder))
