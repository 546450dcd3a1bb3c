import json
from pathlib import Path

import pytest

from tests.support.server import planted, running_server, seeded_reply

PLANT = Path(__file__).with_name("batch_dependent_kernel")
NAMED = "Kernel rms_norm (call 1 in layer 0)"


def check_exactness(server):
    result = server.command("exact", "--url", server.url, "--json")
    return result.returncode, json.loads(result.stdout)


@pytest.mark.thorough
def test_load_and_caching_change_no_bit(tiny_model):
    with running_server(tiny_model, all_cores=True) as server:
        status, report = check_exactness(server)
    assert (status, report["different"], report["skipped"]) == (0, 0, [])
    assert report["identical"] >= 31 and report["cache_hits"] > 0 and report["pauses"] > 0


def test_a_batch_dependent_kernel_is_refused_at_the_start(tiny_model):
    with running_server(tiny_model, environment=planted(PLANT), ready=False) as server:
        assert server.wait_until_gone() == 1
        assert NAMED in server.log and "--allow-inexact" in server.log


@pytest.mark.thorough
def test_ranks_refuse_together(tiny_model):
    environment = planted(PLANT) | {"PLANTED_RANK": "1"}
    with running_server(tiny_model, "--tp", 2, environment=environment, ready=False) as server:
        assert server.wait_until_gone() == 1
        assert NAMED in server.log and "Seen by rank 1" in server.log


@pytest.mark.thorough
def test_ranks_agree_on_a_kernel_that_only_one_of_them_has(tiny_model):
    environment = planted(PLANT) | {"PLANTED_RANK": "1"}
    with running_server(tiny_model, "--tp", 2, "--allow-inexact", environment=environment) as server:
        assert NAMED in server.log and "Seen by rank 1" in server.log
        assert server.send(prompt="Hello", max_tokens=2).reply()[0] == 200


@pytest.mark.thorough
def test_a_batch_dependent_kernel_may_be_allowed_and_is_then_caught_from_outside(tiny_model):
    with running_server(tiny_model, "--allow-inexact", environment=planted(PLANT)) as server:
        assert NAMED in server.log
        status, report = check_exactness(server)
    assert (status, report["ok"]) == (1, False)
    assert any("loaded" in case["differences"] for case in report["cases"])


@pytest.mark.thorough
def test_an_eager_server_gives_the_same_bits(tiny_model):
    replies = []
    for flags in (), ("--enforce-eager",):
        with running_server(tiny_model, *flags) as server:
            replies.append(server.send(**seeded_reply(20)).tokens())
    assert len(replies[0]) == 20 and replies[0] == replies[1]
