"""Downloading shards into the hub's cache so that an interrupted one goes on where it stopped.

huggingface_hub retries within one call, but writes to a file with a random name that no later call reads, so a
kill loses the whole shard. test_resuming.py shows that, and fails once this file is no longer needed for it.
Without Xet, it also refuses files over 50 GB.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import BinaryIO

from tf_actor.protocol.errors import OperatorError

log = logging.getLogger(__name__)

_AT_ONCE = 8
_RANGE_BYTES = 1 << 30  # the hub's CDN refuses to send a very large file in one answer
_PAUSES_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)
"""One of these follows each failure in a row that brought no byte."""
_PARTIAL = re.compile(r"[\w-]+\.incomplete")  # the library's own leftovers have one more dot


def partial_bytes(repository: Path) -> int:
    """Count the bytes of the unfinished downloads in a repository's folder of the cache."""
    return sum(_size(path) for path in repository.glob("blobs/*") if _PARTIAL.fullmatch(path.name))


def download_shards(
    model: str, snapshot: Path, names: Sequence[str], on_progress: Callable[[int, int], None]
) -> None:
    """`snapshot` is the cache's folder for the revision. What is on disk already counts as done."""
    failed = threading.Event()

    def report() -> None:
        on_progress(sum(shard.done for shard in shards), sum(shard.size for shard in shards))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        shards = list(pool.map(lambda name: _Shard(model, snapshot / name, report, failed), names))
        try:
            for job in as_completed([pool.submit(shard.fetch) for shard in shards]):
                job.result()
        finally:
            failed.set()


class _Shard:
    def __init__(self, model: str, path: Path, report: Callable[[], None], stop: threading.Event) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        self._path, self._report, self._stop = path, report, stop
        self._url = hf_hub_url(model, path.name, revision=path.parent.name)
        about = get_hf_file_metadata(self._url, retry_on_errors=True)
        if about.size is None or not re.fullmatch(r"[\w-]+", about.etag or ""):
            raise OperatorError(f"the hub gives no size or no hash for {path.name}.")
        self._blob = path.parents[2] / "blobs" / str(about.etag)
        self._partial = self._blob.with_suffix(".incomplete")
        self._digest = hashlib.sha256()
        self.size = about.size
        self.done = self.size if self._blob.exists() else min(self.size, _size(self._partial))

    def fetch(self) -> None:
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        # This is the library's own lock, so other ranks on this node and `hf download` take turns with us.
        repository = self._blob.parents[1]
        lock = repository.parent / ".locks" / repository.name / f"{self._blob.name}.lock"
        for folder in (lock.parent, self._blob.parent, self._path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not self._path.exists():
                if not self._blob.exists():
                    self._complete_blob()
                self._link()
        self.done = self.size
        self._report()

    def _complete_blob(self) -> None:
        self._report()
        with self._partial.open("a+b") as file:
            file.seek(0)
            self._digest, self.done = hashlib.file_digest(file, "sha256"), file.tell()
            self._append_the_rest(file)
            file.flush()
            os.fsync(file.fileno())
        is_sha256 = len(self._blob.name) == 2 * self._digest.digest_size  # small files have git's hash
        if self.done != self.size or (is_sha256 and self._digest.hexdigest() != self._blob.name):
            self._partial.unlink()
            raise OperatorError(f"{self._path.name} does not match its hash, and is deleted. Start again.")
        self._partial.rename(self._blob)

    def _append_the_rest(self, file: BinaryIO) -> None:
        pauses, furthest = iter(_PAUSES_SECONDS), self.done
        while self.done < self.size:
            try:
                self._append_range(file)
            except Exception as error:  # the hub's client raises its HTTP library's errors too
                if self.done > furthest:
                    pauses, furthest = iter(_PAUSES_SECONDS), self.done
                if not _may_pass(error) or (pause := next(pauses, None)) is None:
                    raise
                log.warning("%s broke off at byte %d. Trying again.", self._path.name, self.done)
                self._stop.wait(pause)

    def _append_range(self, file: BinaryIO) -> None:
        from huggingface_hub import constants, get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self._raise_if_stopped()
        first, last = self.done, min(self.size, self.done + _RANGE_BYTES) - 1
        headers = build_hf_headers() | {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
        # Always from the hub's own address: the signed one that it redirects to expires.
        with get_session().stream(
            "GET", self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and first:
                log.warning("The hub sends no ranges, so %s starts from its first byte.", self._path.name)
                file.truncate(0)
                self._digest, self.done = hashlib.sha256(), 0
            for chunk in response.iter_bytes():
                self._append(file, chunk)
        if self.done <= last:
            raise EOFError(f"{self._path.name} ended at byte {self.done:,} of {self.size:,}")

    def _append(self, file: BinaryIO, chunk: bytes) -> None:
        self._raise_if_stopped()
        file.write(chunk)
        self._digest.update(chunk)
        self.done += len(chunk)
        self._report()

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise OperatorError("another shard has failed.")

    def _link(self) -> None:
        self._path.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            self._path.symlink_to(os.path.relpath(self._blob, self._path.parent))
        except OSError:  # on a disk without links, the library too keeps the file in the snapshot
            self._blob.rename(self._path)


def _may_pass(error: Exception) -> bool:
    """A broken connection or a busy hub may pass. A refusal or a full disk will not."""
    if status := getattr(getattr(error, "response", None), "status_code", 0):
        return status in (408, 429) or status >= 500
    return not isinstance(error, OSError | OperatorError)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
