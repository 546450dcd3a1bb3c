"""A repository on the Hugging Face hub at one commit, and its files in this machine's cache."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.identity import NAMED_TEMPLATES
from tf_actor.recipes.setup.hub_cache import MAIN, cached_snapshots, is_commit, note_commit, snapshot_folder
from tf_actor.recipes.setup.resuming import download_shards

OnProgress = Callable[[int, int], None]
"""It gets the bytes downloaded and the bytes expected, on any thread. Cached files count for neither."""


@dataclass(frozen=True)
class Snapshot:
    model: str
    commit: str
    files: dict[str, int | None]
    """Lists the files that may be needed, with their sizes if the hub gives them."""
    hub_fault: str | None = None
    """Says why the hub could not be asked. `files` are then those in the cache."""

    @property
    def folder(self) -> Path:
        return snapshot_folder(self.model, self.commit)

    def fetch_small(self, patterns: Iterable[str]) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        no_bar: Any = partial(tqdm, disable=True)
        with explaining_hub_errors(self.model):
            for name in matching(self.files, patterns):
                hf_hub_download(self.model, name, revision=self.commit, tqdm_class=no_bar)
        return self.folder

    def tensors_in(self, shard: str) -> Collection[str]:
        """Only its header is fetched."""
        from huggingface_hub import HfApi

        with explaining_hub_errors(self.model):
            return HfApi().parse_safetensors_file_metadata(self.model, shard, revision=self.commit).tensors

    def fetch_shards(self, names: Iterable[str], on_progress: OnProgress) -> Path:
        """They resume if interrupted."""
        absent = [name for name in sorted(names) if not (self.folder / name).exists()]
        with explaining_hub_errors(self.model):
            download_shards(self.model, self.folder, absent, on_progress)
        return self.folder


def look_up(model: str, revision: str | None, suffices: Callable[[Path], bool] = Path.is_dir) -> Snapshot:
    """Ask the hub for the revision. Without the hub, take the last one in the cache that `suffices`."""
    try:
        return _ask_hub(model, revision or MAIN)
    except OperatorError as error:
        if (folder := next(filter(suffices, cached_snapshots(model, revision)), None)) is None:
            raise
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        return Snapshot(model, folder.name, {**sizes}, str(error))


def _ask_hub(model: str, revision: str) -> Snapshot:
    """A model's description names its files, also on mirrors that cannot list a commit's tree."""
    from huggingface_hub import HfApi, constants

    with explaining_hub_errors(model):
        about = HfApi().model_info(
            model, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        commit = str(about.sha)
        if not is_commit(commit) or (is_commit(revision) and commit != revision):
            raise ValueError(f"the hub answers for {revision} with the commit {commit!r}.")
    if revision != commit:
        note_commit(model, revision, commit)
    files = {file.rfilename: file.size for file in about.siblings or () if may_be_needed(file.rfilename)}
    return Snapshot(model, commit, files)


def may_be_needed(name: str) -> bool:
    """Other folders hold other formats, and a trainer's earlier saves."""
    return "/" not in name or fnmatch(name, NAMED_TEMPLATES)


def matching(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    return sorted({name for pattern in patterns for name in names if fnmatch(name, pattern)})


@contextlib.contextmanager
def explaining_hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise OperatorError(
            f"{model} is gated. Accept its licence on huggingface.co, then set HF_TOKEN or run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise OperatorError(
            f"{model} is neither a folder nor a model that huggingface.co shows you."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise OperatorError(f"{model} has no such branch, tag or commit. Check --revision.") from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OperatorError(f"Cannot download {model}: {reason}") from error
