"""Private folders for a server's sockets, which temporary folders' cleaners and logouts remove while it runs."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from tf_actor.protocol.errors import OperatorError

_SPARE_BASES = ("/tmp", "/dev/shm")
_LEAST_FREE_BYTES = 1024 * 1024

_spares: list[Path] = []


def socket_path(endpoint: str) -> Path | None:
    return Path(endpoint.removeprefix("ipc://")) if endpoint.startswith("ipc://") else None


def is_private(folder: Path) -> bool:
    """Whether it is a folder of ours that nobody else can enter."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def remake(folder: Path) -> bool:
    """Make it if it is gone, unless another user has taken its parent's place. Returns whether it is private."""
    with contextlib.suppress(OSError):
        if not folder.parent.exists():
            remake(folder.parent)
        if folder.parent.stat().st_uid in (0, os.getuid()):
            folder.mkdir(mode=0o700)
    return is_private(folder)


def usable_folder(usual: Path) -> Path:
    """The usual folder, unless it cannot be made again or its disk is full."""
    for folder in (usual, *_spares):
        if remake(folder) and _has_room(folder):
            return folder
    for base in map(Path, _SPARE_BASES):
        with contextlib.suppress(OSError):
            if _has_room(base):
                _spares.append(Path(tempfile.mkdtemp(prefix="tf-actor-", dir=base)))
                return _spares[-1]
    raise OperatorError(f"There is no room for sockets in {usual}, or in {' or '.join(_SPARE_BASES)}.")


def remove_spare_folders() -> None:
    while _spares:
        shutil.rmtree(_spares.pop(), ignore_errors=True)


def _has_room(folder: Path) -> bool:
    return shutil.disk_usage(folder).free >= _LEAST_FREE_BYTES
