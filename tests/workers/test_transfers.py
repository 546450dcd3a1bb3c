"""A worker's copies to and from its tiers, and the disk's format."""

import errno
import threading

import numpy as np
import pytest
import torch

from tests.support.server import wait_for
from tf_actor.protocol.messages.to_worker import Abandon, Restore, Save
from tf_actor.protocol.tiers import entry_name
from tf_actor.workers.kernels.host import Host
from tf_actor.workers.tiers.disk import DiskStore
from tf_actor.workers.tiers.store import DamagedError, HostStore
from tf_actor.workers.tiers.transfers import Transfers

OWNER = bytes(range(8))
NAMES = [entry_name(0, bytes([index]) * 16, OWNER) for index in range(3)]


def disk_store(tmp_path, identity=b"identity"):
    store = DiskStore(tmp_path / "model" / "0", identity)
    return store, store.scan()


def answer(transfers, order=None):
    if order:
        transfers.start(order)
    return wait_for(transfers.finished, "an answer")[0].moved


class Gated(HostStore):
    """Each read and write waits to be let through."""

    def __init__(self):
        super().__init__()
        self.reached, self.gate = threading.Event(), threading.Event()

    def wait(self):
        self.reached.set()
        self.gate.wait()

    def put(self, name, data):
        self.wait()
        super().put(name, data)

    def get(self, name, size):
        self.wait()
        return np.ones(size, np.uint8)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pages_come_back_bit_for_bit_after_the_work_that_was_queued(tmp_path, tier, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    host = (
        pytest.importorskip("tf_actor.workers.kernels.cuda.executors").Gpu(0, None)
        if device == "cuda"
        else Host()
    )
    pages = torch.zeros(6, 4, 512, dtype=torch.bfloat16, device=device)
    wanted = torch.randn(3, 4, 512).to(pages)
    transfers = Transfers(host, [pages], {tier: disk_store(tmp_path)[0] if tier == "disk" else HostStore()})
    if device == "cuda":
        torch.cuda._sleep(10**8)
    pages[:3] = wanted
    assert answer(transfers, Save(0, tier, [], NAMES, [0, 1, 2])).entries == 3
    assert answer(transfers, Restore(1, tier, NAMES, [5, 4, 3])).entries == 3
    assert torch.equal(pages[3:].flip(0), wanted)


def test_a_save_skips_the_abandoned_pages_that_it_had_yet_to_copy():
    store, pages = Gated(), torch.zeros(3, 8, dtype=torch.uint8)
    transfers = Transfers(Host(), [pages], {"host": store})
    transfers.start(Save(0, "host", [], NAMES, [0, 1, 2]))
    store.reached.wait()
    transfers.abandon(Abandon(0, NAMES[:2]))
    pages[:2] = 7
    store.gate.set()
    assert answer(transfers).skipped == {NAMES[1]}
    assert {name: data.sum() for name, data in store._entries.items()} == {NAMES[0]: 0, NAMES[2]: 0}


def test_an_abandoned_restore_is_answered_at_once_and_writes_nothing_more():
    store, pages = Gated(), torch.zeros(3, 8, dtype=torch.uint8)
    transfers = Transfers(Host(), [pages], {"host": store})
    transfers.start(Restore(0, "host", NAMES[:2], [0, 1]))
    store.reached.wait()
    transfers.abandon(Abandon(0))
    assert [each.moved.entries for each in transfers.finished()] == [0]
    store.gate.set()
    assert answer(transfers, Restore(1, "host", NAMES[2:], [2])).entries == 1
    assert pages.sum(1).tolist() == [0, 0, 8]


def test_a_full_disk_leaves_no_part_of_an_entry(tmp_path, monkeypatch):
    store, _ = disk_store(tmp_path)
    transfers = Transfers(Host(), [torch.zeros(3, 8)], {"disk": store})
    answer(transfers, Save(0, "disk", [], NAMES[:1], [0]))
    write = store._write

    def parts():
        yield b"half"
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(store, "_write", lambda path, _: write(path, parts()))
    moved = answer(transfers, Save(1, "disk", [], NAMES, [None, 1, 2]))
    assert (moved.entries, moved.trouble, moved.problem) == (1, "full", "No space left on device")
    assert (
        sum(path.is_file() for path in tmp_path.rglob("*")) == 2
    )  # The first entry and its owner's name remain.


def test_entries_are_listed_in_the_order_of_their_use(tmp_path):
    store, _ = disk_store(tmp_path)
    for name in NAMES:
        store.put(name, np.zeros(8, np.uint8))
    store.touch(NAMES[0])
    assert disk_store(tmp_path)[1] == [*NAMES[1:], NAMES[0]]


def test_an_owners_folder_goes_with_its_last_entry(tmp_path):
    store, _ = disk_store(tmp_path)
    for name in NAMES:
        store.put(name, np.zeros(8, np.uint8))
    store.drop(NAMES[1:])
    assert disk_store(tmp_path)[1] == NAMES[:1]
    store.drop(NAMES)
    assert not list((tmp_path / "model/0").iterdir()) and store.bytes == 0


def test_format_1_opens_but_only_for_the_arithmetic_that_wrote_it(tmp_path):
    store, _ = disk_store(tmp_path)
    (owner := tmp_path / "model/0/0001020304050607").mkdir()
    (owner / ("00" + "01" * 16)).write_bytes(bytes.fromhex("74666163746f724b010000006ae9edc7") + b"page")
    assert disk_store(tmp_path)[1] == [NAMES[1]] and store.get(NAMES[1], 4).tobytes() == b"page"
    with pytest.raises(DamagedError):
        disk_store(tmp_path, b"another")[0].get(NAMES[1], 4)


def test_a_large_page_goes_in_pieces_and_an_abandoned_restore_stops_between_them():
    class Abandoning(Host):
        def copy_aside(self, target, source):
            super().copy_aside(target, source)
            if job := transfers._jobs.get(2):
                abandoning.start()
                wait_for(lambda: job.is_abandoned, "the order to arrive")

    pages = torch.zeros(3, 9 << 20, dtype=torch.uint8)
    pages[0].random_(1, 256)
    transfers = Transfers(Abandoning(), [pages], {"host": HostStore()})
    abandoning = threading.Thread(target=transfers.abandon, args=[Abandon(2)])
    answer(transfers, Save(0, "host", [], NAMES[:1], [0]))
    answer(transfers, Restore(1, "host", NAMES[:1], [1]))
    assert answer(transfers, Restore(2, "host", NAMES[:1], [2])).entries == 0
    abandoning.join()
    assert torch.equal(pages[1], pages[0]) and pages[2].count_nonzero() == 4 << 20
