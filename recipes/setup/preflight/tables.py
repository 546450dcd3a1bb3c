"""Whether a model's Engram tables can be had, and how much of them this machine has."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import engram_of
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.families.shards import Shards
from tf_actor.protocol.families.spec import LocalModel
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.setup.engram import find_tables, holds_tables
from tf_actor.recipes.setup.hub_cache import cached_repository
from tf_actor.recipes.setup.preflight.findings import Finding, describe_size
from tf_actor.recipes.setup.resuming import partial_bytes
from tf_actor.recipes.setup.weights import is_folder_name, stored_folder, stored_weights


class Tables(Struct, frozen=True):
    size: int = 0
    source: str | None = None
    """None if they are among the model's own weights."""
    shards: tuple[str, ...] = ()


class StoredTables(Struct, frozen=True):
    shards: dict[str, int] = {}
    """The sizes of the source's whole shards, whatever they hold."""
    partial: int = 0


def check_tables(settings: ModelSettings) -> tuple[Tables, list[Finding]]:
    """Call it once the model's config is here."""
    try:
        model = _stored_model(settings)
        if model is None or (engram := engram_of(model.spec)) is None:
            return Tables(), []
        cached = stored_folder(settings.engram) if settings.engram else None
        # Tables that are all here are read from their folder, which spares the call to the hub.
        is_here = cached and holds_tables(cached, engram)
        source = find_tables(replace(settings, engram=str(cached)) if is_here else settings, model)
    except OperatorError as error:
        return Tables(), [Finding("problem", "model", str(error))]
    if source is None:
        return Tables(engram.table_bytes), []
    text = f"The Engram tables ({describe_size(engram.table_bytes)}) come from {settings.engram}."
    return Tables(engram.table_bytes, settings.engram, source.shards), [Finding("ok", "model", text)]


def _stored_model(settings: ModelSettings) -> LocalModel | None:
    name, stored = settings.model, stored_weights(settings.model, settings.revision)
    if stored.folder is None:
        return None
    folder = Path(stored.folder)
    spec = read_model_spec(folder)
    return LocalModel(
        folder, spec, spec.context, None if stored.complete or is_folder_name(name) else folder.name
    )


def stored_tables(source: str) -> StoredTables:
    """Asks no hub. A source that cannot be read has nothing, since the model may not need it."""
    try:
        if is_folder_name(source):
            return StoredTables(_whole_shards(Path(source).expanduser()))
        repository = cached_repository(source)
        snapshots = map(_whole_shards, repository.glob("snapshots/*"))
        shards = {name: size for snapshot in snapshots for name, size in snapshot.items()}
        return StoredTables(shards, partial_bytes(repository))
    except (OperatorError, OSError, RuntimeError):  # the last for an unknown ~user
        return StoredTables()


def _whole_shards(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in Shards(folder).whole}
