"""Finding and sizing a worker's tiers at start-up."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_worker import Load, Start
from tf_actor.protocol.settings import DEFAULT_DISK_GIB
from tf_actor.protocol.system.cache_folder import model_folder, root_of
from tf_actor.protocol.system.concurrency import in_daemon_thread
from tf_actor.protocol.tiers import MAX_ENTRIES, Storage, TierName
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.resources import available_memory
from tf_actor.workers.tiers.disk import DiskStore, OtherModels, file_bytes
from tf_actor.workers.tiers.store import HostStore, Store
from tf_actor.workers.tiers.transfers import Transfers

_GIB = 2**30
_HOST_SHARE = 0.2
_DISK_SHARE = 0.5
_SCAN_SECONDS = 30
"""Once the weights are loaded, a disk that has not listed its entries gets so much longer."""


class _Disk(NamedTuple):
    store: DiskStore
    limit: int
    entries: list[bytes]
    notes: list[str]


class Opening:
    """The disk is listed in the background, while the weights load."""

    def __init__(self, load: Load, start: Start, kernels: Kernels) -> None:
        self._load, self._start, self._kernels, self._settings = load, start, kernels, load.tiers.settings
        self._disk: Future[_Disk] | None = None
        if folder := self._settings.cache_dir:
            self._disk = in_daemon_thread(lambda: self._open_disk(root_of(folder)))
        self.storage: list[Storage] = []
        self.notes: list[str] = []

    def _open_disk(self, root: Path) -> _Disk:
        start, folder = self._start, model_folder(root, self._load.tiers.identity)
        store = DiskStore(folder / str(start.rank), self._identity())
        entries, notes = store.scan(), []
        store.name_owners(self._load.tiers.callers)
        others = OtherModels(folder, start.local_size)
        room = shutil.disk_usage(root).free + others.bytes + store.bytes * start.local_size
        gibibytes = self._settings.cache_dir_gib or min(
            DEFAULT_DISK_GIB, _DISK_SHARE * room / _GIB / self._load.tiers.engines
        )
        others.limit = int(gibibytes * _GIB)
        if start.local_rank == 0 and others.bytes:
            store.others = others
            others.make_room(store.bytes)
            notes.append(
                f"{root} has entries of other weights, settings or versions. They are not used, and go first."
            )
        return _Disk(store, others.limit // start.local_size, entries, notes)

    def _identity(self) -> bytes:
        """Rank 0 cannot vouch for another node's processor, or for all of its copy of the checkpoint."""
        start = self._start
        return repr(
            (self._load.tiers.identity, start.rank, self._kernels.arithmetic, start.contents)
        ).encode()

    def finish(self, pages: Sequence[Tensor]) -> Transfers:
        """Call this once the pages are made."""
        sizes, stores = tuple(each[0].nbytes for each in pages), dict[TierName, Store]()
        if limit := self._host_bytes():
            stores["host"] = HostStore()
            self.storage.append(Storage("host", limit, sizes))
        if disk := self._wait_for_disk():
            stores["disk"], self.notes = disk.store, disk.notes
            newest, rest = disk.entries[-MAX_ENTRIES:], disk.entries[:-MAX_ENTRIES][:MAX_ENTRIES]
            self.storage.append(Storage("disk", disk.limit, tuple(map(file_bytes, sizes)), newest, rest))
        return Transfers(self._kernels.host, pages, stores)

    def _host_bytes(self) -> int:
        if (gibibytes := self._settings.cache_host_gib) is None:
            is_discrete = self._kernels.device.type != "cpu" and not self._kernels.is_unified
            gibibytes = (
                _HOST_SHARE * available_memory() / _GIB / self._load.tiers.engines if is_discrete else 0
            )
        return int(gibibytes * _GIB / self._start.local_size)

    def _wait_for_disk(self) -> _Disk | None:
        try:
            return self._disk.result(_SCAN_SECONDS) if self._disk else None
        except (OSError, OperatorError) as error:  # A timeout is an OSError too.
            problem = getattr(error, "strerror", None) or str(error).rstrip(".") or "it does not answer"
            self.notes.append(f"The server goes on without {self._settings.cache_dir}: {problem}.")
            return None
