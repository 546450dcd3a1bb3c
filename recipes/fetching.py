"""Finding a model on disk, downloading it if need be. Its config is checked before its weights are fetched."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.model import LocalModel, ModelSpec, read_model_spec
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.resuming import download_shards

_DESCRIPTION = ["config.json"]
BESIDE_WEIGHTS = ["*config.json", "tokenizer*", "*tokens*.json", "chat_template.*"]
_EVERYTHING = [*BESIDE_WEIGHTS, "model*.safetensors*"]
_SHARDS = "*.safetensors"

OnProgress = Callable[[int, int], None]
"""Given the bytes downloaded and the bytes expected, on any thread. Cached files count for neither."""

DOWNLOADING = "Downloading the model (MB)"

Result = TypeVar("Result")


def megabytes(count: int) -> int:
    return math.ceil(count / 1_000_000)


class Downloads:
    """Runs the functions below on threads that nobody need wait for."""

    def __init__(self) -> None:
        self._jobs: list[Future[Any]] = []

    @property
    def are_running(self) -> bool:
        return any(job.running() for job in self._jobs)

    async def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        job: Future[Result] = Future()

        def work() -> None:
            if job.set_running_or_notify_cancel():
                try:
                    job.set_result(function(*arguments))
                except Exception as error:
                    job.set_exception(error)

        self._jobs.append(job)
        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(job)


def describe_model(settings: ModelSettings) -> LocalModel:
    """The model's shape, context and revision. Its folder may hold only the config."""
    folder = fetch_config(settings.model)
    spec, revision = read_model_spec(folder), None if own_folder(settings.model) else folder.name
    return LocalModel(folder, spec, chosen_context(settings, spec), revision)


def chosen_context(settings: ModelSettings, spec: ModelSpec) -> int:
    if (settings.max_model_len or 0) > spec.context:
        raise OperatorError(
            f"--max-model-len {settings.max_model_len} is more than the {spec.context} tokens "
            f"that {settings.model} was made for."
        )
    return settings.max_model_len or spec.context


def fetch_config(model: str) -> Path:
    """A folder with at least config.json."""
    return own_folder(model) or download(model, None, _DESCRIPTION)


def fetch_checkpoint(model: str, revision: str | None, on_progress: OnProgress) -> Path:
    """The folder with all of it. Every node asks for the revision that rank 0 saw."""
    return own_folder(model) or download(model, revision, _EVERYTHING, on_progress)


def fetch_tokenizer(model: str) -> Path:
    """A folder with all but the weights."""
    return own_folder(model) or download(model, None, BESIDE_WEIGHTS)


def own_folder(model: str, flag: str = "--model") -> Path | None:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.is_absolute() or model.startswith(".") or path.exists():
        raise OperatorError(
            f"{model} is not a folder. {flag} takes a checkpoint's folder or a Hugging Face id."
        )
    return None


def _reporting_bar(on_progress: OnProgress) -> Any:
    """A class to stand in for the hub's progress bars, which it draws even when it downloads nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    byte_bars: list[tqdm] = []

    class ReportingBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._counts_bytes = options.get("unit") == "B"
            if self._counts_bytes:
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes and self.total:
                self.n += n or 0
                # The hub counts bytes received and bytes written apart, and either may be ahead.
                on_progress(int(min(max(bar.n for bar in byte_bars), self.total)), int(self.total))

    return ReportingBar


def download(
    model: str, revision: str | None, patterns: list[str], on_progress: OnProgress = lambda done, total: None
) -> Path:
    """The revision's folder in the cache, once it has the files that match. Shards resume if interrupted."""
    from huggingface_hub import snapshot_download

    with explaining_hub_errors(model):
        bar, skipped = _reporting_bar(on_progress), ["*/*", _SHARDS]
        folder = Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=skipped, tqdm_class=bar
            )
        )
        if any("safetensors" in pattern for pattern in patterns):
            download_shards(model, folder, _absent_shards(model, folder, patterns), on_progress)
    return folder


def _absent_shards(model: str, snapshot: Path, patterns: list[str]) -> list[str]:
    return [
        name
        for name in listed_files(model, snapshot.name)
        if fnmatch(name, _SHARDS)
        and any(fnmatch(name, pattern) for pattern in patterns)
        and not (snapshot / name).exists()
    ]


def listed_files(model: str, revision: str) -> list[str]:
    """Those at the top of a revision that `download` has seen. Asks no hub."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    try:
        return [file.path for file in get_cached_repo_tree(model, revision=revision) if "/" not in file.path]
    except errors.CachedRepoTreeNotFoundError:  # a cache that was copied here, with no hub in reach
        snapshot = snapshot_download(model, revision=revision, local_files_only=True)
        return [path.name for path in Path(snapshot).iterdir()]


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
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OperatorError(f"Cannot download {model}: {reason}") from error
