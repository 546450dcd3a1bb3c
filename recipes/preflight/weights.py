"""How large a model's weights are, and how much of them this machine has."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.shards import missing_shards
from tf_actor.recipes.resuming import partial_bytes

WEIGHTS = "model*.safetensors"
_HUB_SECONDS = 5


class StoredWeights(Struct, frozen=True):
    folder: str | None = None
    size: int = 0
    complete: bool = False
    partial: int = 0
    """The bytes of downloads that will resume."""


def is_folder_name(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def stored_weights(model: str) -> StoredWeights:
    """Asks no hub."""
    try:
        return _measure(model)
    except (OSError, RuntimeError) as error:  # the latter for an unknown ~user
        raise OperatorError(f"Cannot look for {model}: {error}.") from error


def _measure(model: str) -> StoredWeights:
    folder = Path(model).expanduser() if is_folder_name(model) else _cached_folder(model)
    if folder is None or not folder.is_dir():
        return StoredWeights()
    sizes = {path.name: path.stat().st_size for path in folder.glob(WEIGHTS) if path.is_file()}
    has_index = (
        folder / "model.safetensors.index.json"
    ).exists()  # or nothing says that the shards are all there
    complete = "model.safetensors" in sizes or (has_index and not missing_shards(folder))
    partial = 0 if is_folder_name(model) else partial_bytes(cached_repository(model))
    return StoredWeights(str(folder.resolve()), sum(sizes.values()), complete, partial)


def size_on_hub(model: str) -> int:
    from huggingface_hub import HfApi

    try:
        files = HfApi().model_info(model, files_metadata=True, timeout=_HUB_SECONDS).siblings or []
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise OperatorError(str(error).strip().partition("\n")[0] or type(error).__name__) from error
    weights = [file for file in files if fnmatch(file.rfilename, WEIGHTS) and "/" not in file.rfilename]
    if size := sum(file.size or 0 for file in weights):
        return size
    raise OperatorError(f"it lists no size for {WEIGHTS}")


def download_space() -> tuple[str, int]:
    """Where downloads go, and the bytes free there."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    return str(cache), shutil.disk_usage(existing).free


def cached_repository(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")


def _cached_folder(model: str) -> Path | None:
    """The newest snapshot. A node that only ever fetched rank 0's revision has no record of `main`."""
    folders = [config.parent for config in cached_repository(model).glob("snapshots/*/config.json")]
    return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)
