"""Copying pages to and from the tiers, while tasks go on.

No task waits for a copy. Rank 0 reuses a page whenever it likes, but first abandons any transfer that names it.
So a page that was copied out before that is whole, and none is copied in after it.
"""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.messages.to_coordinator import Moved, Ready
from tf_actor.protocol.messages.to_worker import Abandon, Restore, Save, Transfer
from tf_actor.protocol.tiers import RESTORE_SECONDS, STUCK_SECONDS, TierName, group_in
from tf_actor.workers.kernels.host import Host, Mark
from tf_actor.workers.tiers.store import Store

_PIECE_BYTES = 4 * 2**20
"""A large page is copied in pieces, since an `Abandon`, and the tasks' own copies, may have to wait for one."""


@dataclass(eq=False)
class _Job:
    order: Transfer
    earlier_work: Mark
    future: Future[None] | None = None
    """A restore that finds its tier stuck is not even queued."""
    moved: Moved = field(default_factory=lambda: Moved(0))
    is_abandoned: bool = False
    abandoned_entries: set[bytes] = field(default_factory=set)
    skipped: set[bytes] = field(default_factory=set)
    writing_page: threading.Lock = field(default_factory=threading.Lock)


class _Lanes:
    """A tier reads on one thread and writes on another, so a slow one holds up only its own."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.reader, self.writer = ThreadPoolExecutor(1, "restore"), ThreadPoolExecutor(1, "save")
        self.reading_since: float | None = None

    def is_stuck(self) -> bool:
        since = self.reading_since
        return since is not None and time.monotonic() - since > STUCK_SECONDS


class Transfers:
    def __init__(self, host: Host, pages: Sequence[Tensor], stores: Mapping[TierName, Store]) -> None:
        """`pages` has each state group's."""
        self._host, self._pages = host, pages
        self._lanes = {tier: _Lanes(store) for tier, store in stores.items()}
        self._jobs: dict[int, _Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def start(self, order: Transfer) -> None:
        job, lanes = _Job(order, self._host.mark()), self._lanes[order.tier]
        self._jobs[order.ticket] = job
        if isinstance(order, Save):
            job.future = lanes.writer.submit(self._attempt, job, lambda: self._save(job, order, lanes.store))
        elif not lanes.is_stuck():
            job.future = lanes.reader.submit(self._attempt, job, lambda: self._restore(job, order, lanes))

    def abandon(self, order: Abandon) -> None:
        """This waits for the copy of one piece to the device at most, and never for a tier."""
        if job := self._jobs.get(order.ticket):
            job.is_abandoned = True  # A lock is not fair, so the copier must stop of itself.
            with job.writing_page:
                job.abandoned_entries.update(order.entries)

    def finished(self) -> list[Ready]:
        answers = [
            Ready(ticket, moved) for ticket, job in self._jobs.items() if (moved := self._outcome(job))
        ]
        for answer in answers:
            del self._jobs[answer.ticket]
        return answers

    def _outcome(self, job: _Job) -> Moved | None:
        if job.future and job.future.done():
            job.future.result()
            return replace(job.moved, skipped=frozenset(job.skipped))
        if isinstance(job.order, Save):
            return None
        if job.is_abandoned:
            return job.moved
        if job.future is None or self._lanes[job.order.tier].is_stuck():
            self.abandon(Abandon(job.order.ticket))
            return Moved(job.moved.entries, STUCK_SECONDS, "stuck", f"a read took over {STUCK_SECONDS:g} s")
        return None

    @staticmethod
    def _attempt(job: _Job, entries: Callable[[], Iterator[None]]) -> None:
        job.earlier_work.wait()
        start = time.monotonic()
        try:
            for count, _ in enumerate(entries(), 1):
                job.moved = Moved(count, time.monotonic() - start)
                if isinstance(job.order, Restore) and job.moved.seconds > RESTORE_SECONDS:
                    return
        except OSError as error:
            problem = os.strerror(error.errno) if error.errno else error.strerror or "an entry is missing"
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            job.moved = replace(job.moved, trouble="full" if is_full else "lost", problem=problem)

    def _page(self, name: bytes, page: int) -> Tensor:
        return self._pages[group_in(name)][page].view(-1).view(torch.uint8)

    def _save(self, job: _Job, order: Save, store: Store) -> Iterator[None]:
        """Yield after each entry."""
        store.drop(order.dropped)
        store.name_owners(order.callers)
        for name, page in zip(order.entries, order.pages, strict=True):
            if page is None:
                job.skipped.update([] if store.touch(name) else [name])
            else:
                data = torch.empty_like(source := self._page(name, page), device="cpu")
                for target, piece in _pieces(data, source):
                    if name not in job.abandoned_entries:
                        self._host.copy_aside(target, piece)
                if name in job.abandoned_entries:
                    job.skipped.add(name)
                else:
                    store.put(name, data.numpy())
            yield

    def _restore(self, job: _Job, order: Restore, lanes: _Lanes) -> Iterator[None]:
        """Yield after each entry."""
        for name, page in zip(order.entries, order.pages, strict=True):
            if job.is_abandoned:
                return
            target, lanes.reading_since = self._page(name, page), time.monotonic()
            try:
                data = lanes.store.get(name, len(target))
            finally:
                lanes.reading_since = None
            for place, piece in _pieces(target, torch.from_numpy(data)):
                with job.writing_page:
                    if job.is_abandoned:
                        return
                    self._host.copy_aside(place, piece)
            yield


def _pieces(target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(torch.split(target, _PIECE_BYTES), torch.split(source, _PIECE_BYTES), strict=True)
