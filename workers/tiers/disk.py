"""One rank's entries on the disk. `cache_folder` gives the layout.

A file is a header and the page's bytes. The header holds the format's version, and a checksum that also covers
the entry's name and all that decides its bits. A file appears by a rename, but is not synced: after a power
cut, the checksum tells.
"""

import contextlib
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tf_actor.protocol.system.cache_folder import CALLER_FILE, FORMAT_VERSION, entry_files, model_folders
from tf_actor.protocol.system.folders import is_private
from tf_actor.protocol.tiers import DISK_NAME_BYTES, OWNER_BYTES, owner_in
from tf_actor.workers.tiers.store import Bytes, DamagedError, Store

_HEADER = struct.Struct("<8sII")
_MAGIC = b"tfactorK"
_BLOCK_BYTES = 4096
_ENTRY_PATH = re.compile(
    rf"([0-9a-f]{{{2 * OWNER_BYTES}}})/([0-9a-f]{{{2 * (DISK_NAME_BYTES - OWNER_BYTES)}}})"
)


def file_bytes(page_bytes: int) -> int:
    """Return the room that an entry takes on the disk."""
    return _in_blocks(_HEADER.size + page_bytes)


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _remove_if_empty(owner: Path) -> None:
    """Folders count against no limit, so an owner's goes with its last entry."""
    with contextlib.suppress(OSError):
        with os.scandir(owner) as files:
            if any(file.name != CALLER_FILE for file in files):
                return
        (owner / CALLER_FILE).unlink(missing_ok=True)
        owner.rmdir()


class DiskStore(Store):
    def __init__(self, folder: Path, identity: bytes) -> None:
        """`folder` is this rank's, inside its model's."""
        self._folder, self._seed = folder, zlib.crc32(identity)
        self._callers: Mapping[bytes, str] = {}
        """These are the owners of the entries now being saved."""
        self.bytes = 0
        self.others: OtherModels | None = None

    def scan(self) -> list[bytes]:
        """Return the entries' names, the least recently used first. Delete what a cut-off write has left."""
        self._folder.parents[1].mkdir(0o700, parents=True, exist_ok=True)
        self._make_folders(self._folder)
        found, start = [], len(str(self._folder)) + 1
        for path, status in entry_files(self._folder):
            if parts := _ENTRY_PATH.fullmatch(path, start):
                found.append((status.st_mtime_ns, bytes.fromhex(parts[2] + parts[1])))
                self.bytes += _in_blocks(status.st_size)
            else:
                Path(path).unlink()
        return [name for _, name in sorted(found)]

    def _make_folders(self, last: Path) -> None:
        """`--cache-dir` is not made again, since its disk may have been unmounted from above it."""
        for folder in (self._folder.parent, self._folder, last):
            folder.mkdir(0o700, exist_ok=True)
            if not is_private(folder):
                raise PermissionError(0, f"others can enter {folder}")

    def _path(self, name: bytes) -> Path:
        return self._folder / owner_in(name).hex() / name[:-OWNER_BYTES].hex()

    def _header(self, name: bytes, data: Bytes) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(data.data, zlib.crc32(name, self._seed)))

    def put(self, name: bytes, data: Bytes) -> None:
        if self.others:
            self.others.make_room(self.bytes + file_bytes(len(data)))
        path = self._path(name)
        if not path.parent.is_dir():
            self._make_folders(path.parent)
            self._write_caller(owner_in(name))
        self._write(path, [self._header(name, data), data.data])
        self.bytes += file_bytes(len(data))
        self.touch(name)

    def _write(self, path: Path, parts: Iterable[bytes | memoryview]) -> None:
        unfinished = self._folder / f"writing-{os.getpid()}"
        try:
            with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.writelines(parts)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def get(self, name: bytes, size: int) -> Bytes:
        whole = np.fromfile(self._path(name), np.uint8, _HEADER.size + size)
        header, data = whole[: _HEADER.size], whole[_HEADER.size :]
        if len(data) != size or header.tobytes() != self._header(name, data):
            raise DamagedError
        return data

    def drop(self, names: Sequence[bytes]) -> None:
        """Rank 0 has forgotten them all, so one failure must not leave the rest."""
        paths = list(map(self._path, names))
        for path in paths:
            with contextlib.suppress(OSError):
                size = path.lstat().st_size
                path.unlink()
                self.bytes -= _in_blocks(size)
        for folder in {path.parent for path in paths}:
            _remove_if_empty(folder)

    def touch(self, name: bytes) -> bool:
        """The file system's own clock is too coarse to keep a sequence's pages in order."""
        try:
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return False
        return True

    def name_owners(self, callers: Mapping[bytes, str]) -> None:
        known, self._callers = self._callers, callers
        for owner in (owner for owner, caller in callers.items() if known.get(owner) != caller):
            self._write_caller(owner)

    def _write_caller(self, owner: bytes) -> None:
        if (folder := self._folder / owner.hex()).is_dir():
            self._write(folder / CALLER_FILE, [self._callers.get(owner, "").encode()])


class OtherModels:
    """The files that other models and versions have left. They give way to ours, the oldest first."""

    def __init__(self, ours: Path, sharers: int) -> None:
        """So many ranks of this node fill `ours`, each about as much as this one."""
        self._sharers, self.limit = sharers, 0
        others = (folder for folder in model_folders(ours.parent) if folder != ours)
        self._files = sorted(
            (
                (status.st_mtime_ns, path, _in_blocks(status.st_size))
                for folder in others
                for path, status in entry_files(folder)
            ),
            reverse=True,
        )
        self.bytes = sum(size for _, _, size in self._files)

    def make_room(self, own_bytes: int) -> None:
        owners = set()
        while self._files and self.bytes + own_bytes * self._sharers > self.limit:
            _, path, size = self._files.pop()
            Path(path).unlink(missing_ok=True)
            owners.add(Path(path).parent)
            self.bytes -= size
        for owner in owners:
            _remove_if_empty(owner)
