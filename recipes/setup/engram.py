"""Finding and fetching the Engram tables of a model whose checkpoint lacks them."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.config import DeepSeekV41
from tf_actor.protocol.families.deepseek.shape import Engram, engram_of
from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.families.shards import INDEX, ONLY_SHARD, locate
from tf_actor.protocol.families.spec import LocalModel
from tf_actor.protocol.families.table_source import TableSource
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.setup.fetching import describe_model, fetch_index, own_folder
from tf_actor.recipes.setup.hub import OnProgress, Snapshot, look_up

DOWNLOADING_TABLES = "Downloading the Engram tables (MB)"

_CONFIG = "config.json"


def describe_with_tables(settings: ModelSettings) -> LocalModel:
    model = describe_model(settings)
    return replace(model, tables=find_tables(settings, model))


def find_tables(settings: ModelSettings, model: LocalModel) -> TableSource | None:
    """Return None if the model needs none but its own. This fetches only configs and indexes."""
    if (engram := engram_of(model.spec)) is None:
        return None
    if holds_tables(model.folder, engram) or _will_bring_tables(settings.model, model, engram):
        return None
    if settings.engram is None:
        raise OperatorError(
            f"{settings.model} lacks its Engram tables ({', '.join(engram.tensors)}). Give --engram the "
            "Hugging Face id or the folder of the very release that it was made from."
        )
    if folder := own_folder(settings.engram, "--engram"):
        if (folder / _CONFIG).exists():
            _check_config(settings.engram, folder, model.folder, engram)
        shards = tuple(sorted({stored.path.name for stored in engram.locate_tables(folder).values()}))
        return TableSource(str(folder), None, shards, str(folder))
    source = look_up(settings.engram, None, partial(holds_tables, engram=engram))
    _check_config(settings.engram, source.fetch_small([_CONFIG]), model.folder, engram)
    return TableSource(settings.engram, source.commit, _shards_on_hub(source, engram), str(source.folder))


def fetch_tables(source: TableSource, on_progress: OnProgress) -> Path:
    """Return their folder on this node. Every node asks for the revision that rank 0 saw."""
    if source.revision is None:
        return own_folder(source.name, "--engram") or Path(source.name)
    snapshot = look_up(source.name, source.revision)
    snapshot.fetch_small([_CONFIG, INDEX])
    return snapshot.fetch_shards(source.shards, on_progress)


def holds_tables(folder: Path, engram: Engram) -> bool:
    return len(locate(folder, engram.tensors)) == len(engram.tensors)


def _will_bring_tables(name: str, model: LocalModel, engram: Engram) -> bool:
    """Whether the part of a hub's checkpoint that is yet to be fetched has them."""
    if model.revision is None:
        return False
    tensors = engram.tensors
    snapshot = look_up(name, model.revision)
    if (index := fetch_index(snapshot)) is not None:
        return all(index.get(tensor) in snapshot.files for tensor in tensors)
    if ONLY_SHARD not in snapshot.files or (snapshot.folder / ONLY_SHARD).exists():
        return False
    return set(tensors).issubset(snapshot.tensors_in(ONLY_SHARD))


def _check_config(name: str, folder: Path, model_folder: Path, own: Engram) -> None:
    """Only the source's Engram keys are read: its other weights may be in a format that we cannot load."""
    try:
        ours, theirs = _flat_config(model_folder), _flat_config(folder)
        merged = {key: value for key, value in ours.items() if not key.startswith("engram_")}
        merged |= {key: value for key, value in theirs.items() if key.startswith("engram_")}
        engram = engram_of(describe(merged)) if theirs.get("engram_layer_ids") else None
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise OperatorError(f"--engram {name}: its {_CONFIG} cannot be read: {error}.") from error
    if engram is None:
        raise OperatorError(f"--engram {name}: its {_CONFIG} describes no Engram tables.")
    if found := [
        f"{field} is {value} there and {getattr(own, field)} in the model"
        for field, value in asdict(engram).items()
        if value != getattr(own, field)
    ]:
        raise OperatorError(f"--engram {name} has other Engram tables than the model: {'; '.join(found)}.")


def _flat_config(folder: Path) -> dict[str, Any]:
    config = msgspec.json.decode((folder / _CONFIG).read_text(encoding="utf-8-sig"), type=dict[str, Any])
    return DeepSeekV41.flatten(config)


def _shards_on_hub(source: Snapshot, engram: Engram) -> tuple[str, ...]:
    """Return the shards with the tables, and with the tensors that tell their release."""
    name, index = source.model, fetch_index(source)
    if index is None:
        raise OperatorError(f"{name} has no {INDEX} to say where the Engram tables are.")
    if missing := [tensor for tensor in engram.tensors if tensor not in index]:
        raise OperatorError(f"--engram {name}: its {INDEX} lacks {', '.join(missing)}.")
    shards = {index[tensor] for tensor in engram.tensors}
    if absent := sorted(shards - source.files.keys()):
        raise OperatorError(f"--engram {name} lacks {', '.join(absent)}, which its {INDEX} names.")
    with_marks = {index[tensor] for tensor in engram.release_marks if tensor in index}
    return tuple(sorted(shards | (with_marks & source.files.keys())))
