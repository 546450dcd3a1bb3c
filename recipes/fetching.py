"""Finding a model on disk, downloading it if need be. Its config is checked before its weights are fetched."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.model import LocalModel, read_model_spec
from tf_actor.protocol.settings import ModelSettings

_DESCRIPTION = ["config.json"]
_EVERYTHING = ["*config.json", "tokenizer*", "*tokens*.json", "chat_template.*", "model*.safetensors*"]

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
    own_folder = _own_folder(settings.model)
    folder = own_folder or _download(settings.model, None, _DESCRIPTION, lambda done, total: None)
    spec = read_model_spec(folder)
    if (settings.max_model_len or 0) > spec.context:
        raise OperatorError(
            f"--max-model-len {settings.max_model_len} is more than the {spec.context} tokens "
            f"that {settings.model} was made for."
        )
    return LocalModel(
        folder, spec, settings.max_model_len or spec.context, None if own_folder else folder.name
    )


def fetch_checkpoint(model: str, revision: str | None, on_progress: OnProgress) -> Path:
    """The folder with all of it. Every node asks for the revision that rank 0 saw."""
    return _own_folder(model) or _download(model, revision, _EVERYTHING, on_progress)


def fetch_tokenizer(model: str) -> Path:
    """A folder with all but the weights."""
    patterns = [pattern for pattern in _EVERYTHING if "safetensors" not in pattern]
    return _own_folder(model) or _download(model, None, patterns, lambda done, total: None)


def _own_folder(model: str) -> Path | None:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.is_absolute() or model.startswith(".") or path.exists():
        raise OperatorError(
            f"{model} is not a folder. --model takes a checkpoint's folder or a Hugging Face id."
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


def _download(model: str, revision: str | None, patterns: list[str], on_progress: OnProgress) -> Path:
    from huggingface_hub import errors, snapshot_download

    bar = _reporting_bar(on_progress)
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=bar
            )
        )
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
