import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.server import wait_for
from tf_actor.protocol.errors import OperatorError
from tf_actor.recipes.setup import resuming
from tf_actor.recipes.setup.fetching import fetch_checkpoint
from tf_actor.recipes.setup.weights import stored_weights

MODEL, SHARD = "someone/model", "model.safetensors"
DATA = random.Random(0).randbytes(400_000)
SIZE, HALF = len(DATA), len(DATA) // 2


@pytest.fixture
def hub(mock_hub, tmp_path):
    mock_hub.folder = tmp_path / "published"
    mock_hub.folder.mkdir()
    for name in "config.json", "tokenizer.json":
        (mock_hub.folder / name).write_text("{}")
    (mock_hub.folder / SHARD).write_bytes(DATA)
    mock_hub.publish(MODEL, mock_hub.folder)
    return mock_hub


def fetch(*_):
    """The progress that was reported."""
    progress = []
    folder = fetch_checkpoint(MODEL, None, lambda *report: progress.append(report))
    assert (folder / SHARD).read_bytes() == DATA
    return progress


def interrupt(hub, status=503):
    hub.cuts, hub.status_after_cut = {SHARD: HALF}, status
    with pytest.raises(OperatorError, match=f"Cannot download {MODEL}"):
        fetch()
    hub.refusal = None


def test_a_broken_connection_is_taken_up_where_it_broke(hub):
    hub.cuts = {SHARD: HALF}
    fetch()
    assert hub.shards_sent() == [(SHARD, 0, HALF), (SHARD, HALF, HALF)]


@pytest.mark.parametrize("status", [503, 403])
def test_the_next_start_fetches_only_the_rest(hub, status):
    interrupt(hub, status)
    assert stored_weights(MODEL).partial == HALF
    progress = fetch()
    assert (progress[0], progress[-1]) == ((HALF, SIZE), (SIZE, SIZE))
    assert hub.shards_sent() == [(SHARD, 0, HALF), (SHARD, HALF, HALF)]
    assert stored_weights(MODEL).partial == 0


THE_LIBRARY = (
    "from huggingface_hub import constants, hf_hub_download; constants.DOWNLOAD_CHUNK_SIZE = 10_000;"
    f"hf_hub_download({MODEL!r}, {SHARD!r})"
)
OURS = f"from tf_actor.recipes.setup.fetching import fetch_checkpoint; fetch_checkpoint({MODEL!r}, None, max)"


def largest_partial_file(hub):
    return max((path.stat().st_size for path in hub.cache.glob("*/blobs/*.incomplete")), default=0)


def bytes_kept_after_a_kill(hub, program, fetch_again):
    hub.cuts, hub.hangs_at_cut = {SHARD: HALF}, True
    with subprocess.Popen([sys.executable, "-c", program]) as download:
        try:
            wait_for(
                lambda: hub.shards_sent() and largest_partial_file(hub) > HALF / 2, "a part of the shard"
            )
        finally:
            download.kill()
    fetch_again()
    return hub.sent[-1][1]


def test_the_library_loses_a_partial_shard_after_a_kill(hub):
    """This is the reason for resuming.py. If it fails, huggingface_hub may be able to take its place."""
    assert bytes_kept_after_a_kill(hub, THE_LIBRARY, lambda: hf_hub_download(MODEL, SHARD)) == 0


def test_we_keep_a_partial_shard_after_a_kill(hub):
    assert bytes_kept_after_a_kill(hub, OURS, fetch) > HALF / 2


def test_a_file_over_the_librarys_limit_comes_in_bounded_ranges(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", HALF)
    monkeypatch.setattr(resuming, "_RANGE_BYTES", 150_000)
    fetch()
    assert [length for *_, length in hub.shards_sent()] == [150_000, 150_000, 100_000]


def test_a_mirror_without_ranges_still_gives_the_right_bytes(hub):
    interrupt(hub)
    hub.sends_ranges = False
    fetch()


def test_wrong_bytes_are_never_kept(hub):
    interrupt(hub)
    hub.garbles = True
    with pytest.raises(OperatorError, match=f"{SHARD} does not match its hash"):
        fetch()
    hub.garbles = False
    fetch()


def test_a_shard_is_fetched_once_for_all_ranks_revisions_and_tools(hub, monkeypatch):
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(fetch, range(2)))
    for text, fetch_again in ("first", fetch), ("second", lambda: hf_hub_download(MODEL, SHARD)):
        (hub.folder / "README.md").write_text(text)
        hub.publish(MODEL, hub.folder)
        fetch_again()
    fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (fetch(), hub.shards_sent()) == ([], [(SHARD, 0, SIZE)])
