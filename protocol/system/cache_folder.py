"""The layout of `--cache-dir`, which workers fill and `tf-actor cache` reads.

    DIR/lock
    DIR/kv1-IDENTITY/RANK/OWNER/caller       the name of the owner's key
    DIR/kv1-IDENTITY/RANK/OWNER/GROUP_KEY    an entry, named in hexadecimal

The 1 is the format's version. Nothing else in the folder is ever touched.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tf_actor.protocol.errors import OperatorError

FORMAT_VERSION = 1
CALLER_FILE = "caller"
POOL_PREFIX = "pool-"
"""Each pool of a recipe has a folder of its own inside, laid out in the same way."""

_MODEL_FOLDER = re.compile(r"kv\d+-[0-9a-f]{32}")


def root_of(cache_dir: str) -> Path:
    try:
        return Path(cache_dir).expanduser()
    except RuntimeError as error:
        raise OperatorError(
            f"Cannot use {cache_dir} as --cache-dir: there is no such home folder."
        ) from error


def model_folder(root: Path, identity: str) -> Path:
    return root / f"kv{FORMAT_VERSION}-{identity[:32]}"


def model_folders(root: Path) -> list[Path]:
    """Return those of every model, and of every version of the format."""
    return sorted(
        each for each in root.iterdir() if _MODEL_FOLDER.fullmatch(each.name) and not each.is_symlink()
    )


def entry_files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each one's path and status, unfinished ones included. What is deleted meanwhile is left out."""
    for parent, _, names in os.walk(folder, onerror=_raise_unless_gone):
        for name in (name for name in names if name != CALLER_FILE):
            try:
                yield (path := f"{parent}/{name}"), os.lstat(path)
            except FileNotFoundError:
                continue


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def claim(cache_dir: str) -> BinaryIO:
    """Make the folder, and keep other servers out of it until the file returned is closed."""
    root = root_of(cache_dir)
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        lock = os.fdopen(os.open(root / "lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb")
    except OSError as error:
        raise OperatorError(f"Cannot use {root} as --cache-dir: {error.strerror}.") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock.close()
        cause = "another server is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise OperatorError(f"Cannot use {root} as --cache-dir: {cause}.") from error
    return lock
