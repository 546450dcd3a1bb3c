"""Several workers on one machine."""

import pytest

from tests.support.promises import (
    assert_a_hang_up_cancels_a_prefill,
    assert_a_stream_advances_during_a_prefill,
    sample_of,
)
from tests.support.server import (
    run_exact,
    running_server,
)
from tf_actor.protocol.system.folders import is_private
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

# Collectives make a round slow on CPUs, so the bound is one that it can meet.
FLAGS = "--max-gap-ms", 500, "--max-num-batched-tokens", 256
LIGHT_LOAD = "--load-tokens", 600


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its 3 key heads divide unevenly among 2 ranks, and are too few for 4."""
    folder = tmp_path_factory.mktemp("biased")
    return write_tiny_llama(folder, attention_bias=True, tie_word_embeddings=True, num_hidden_layers=2)


@pytest.fixture(scope="module")
def recording(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "one-rank.json"
    with running_server(model) as server:
        run_exact(server, *LIGHT_LOAD, "--record", path)
    return path


@pytest.fixture(scope="module")
def pair(model):
    with running_server(model, "--tp", 2, *FLAGS) as server:
        yield server


@pytest.mark.thorough
def test_two_ranks_give_the_bits_of_one(recording, pair):
    assert len(pair.workers()) == 2
    assert run_exact(pair, *LIGHT_LOAD, "--compare", recording)["identical"] >= 31


def test_the_ranks_meet_through_a_private_file_and_not_a_port(pair):
    [store] = pair.socket_folder.glob("run-*/store")
    assert store.stat().st_size and is_private(store.parent)
    for worker in pair.workers():
        listening = [each.laddr.ip for each in worker.net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"]  # gloo's own


def test_a_stream_gets_tokens_during_a_long_prefill(pair):
    assert_a_stream_advances_during_a_prefill(pair)


def test_a_hang_up_cancels_a_prefill(pair):
    assert_a_hang_up_cancels_a_prefill(pair)


@pytest.mark.thorough
def test_more_ranks_than_key_heads_give_the_bits_of_one(model, recording, tmp_path):
    sample, cases = sample_of(recording, 5, tmp_path)  # four ranks are slow on few cores
    with running_server(model, "--tp", 4, *FLAGS) as server:
        assert len(server.workers()) == 4
        assert run_exact(server, *LIGHT_LOAD, "--compare", sample)["identical"] == cases
