"""How large a model's weights are, and how much of them this machine has."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.shards import has_all_weights, weight_files
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.setup.fetching import look_up_model, shards_to_fetch
from tf_actor.recipes.setup.hub_cache import cached_repository, cached_snapshots
from tf_actor.recipes.setup.resuming import partial_bytes


class StoredWeights(Struct, frozen=True):
    folder: str | None = None
    size: int = 0
    complete: bool = False
    partial: int = 0
    """The bytes of downloads that will resume."""


def is_folder_name(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def stored_folder(model: str, revision: str | None = None) -> Path | None:
    """Find the model's own folder, or its snapshot in the cache. This asks no hub."""
    with _looking_for(model):
        if not is_folder_name(model):
            return next(cached_snapshots(model, revision), None)
        folder = Path(model).expanduser()
        return folder.resolve() if folder.is_dir() else None


def stored_weights(model: str, revision: str | None = None) -> StoredWeights:
    """Asks no hub."""
    if (folder := stored_folder(model, revision)) is None:
        return StoredWeights()
    with _looking_for(model):
        size = sum(path.stat().st_size for path in weight_files(folder))
        partial = 0 if is_folder_name(model) else partial_bytes(cached_repository(model))
        return StoredWeights(str(folder), size, has_all_weights(folder), partial)


@contextlib.contextmanager
def _looking_for(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # the latter for an unknown ~user
        raise OperatorError(f"Cannot look for {model}: {error}.") from error


def size_on_hub(settings: ModelSettings) -> int:
    snapshot = look_up_model(settings.model, settings.revision)
    if size := sum(snapshot.files[shard] or 0 for shard in shards_to_fetch(snapshot)):
        return size
    raise OperatorError("it lists no size for the weights")


def download_space() -> tuple[str, int]:
    """Where downloads go, and the bytes free there."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    return str(cache), shutil.disk_usage(existing).free
