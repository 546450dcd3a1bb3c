import json
from pathlib import Path

import pytest

from tests.support.server import planted, running_server

PLANT = Path(__file__).with_name("batch_dependent_kernel")


def check_exactness(model, **environment):
    with running_server(model, environment=environment) as server:
        result = server.command("exact", "--url", server.url, "--json")
    return result.returncode, json.loads(result.stdout)


@pytest.mark.thorough
def test_load_and_caching_change_no_bit(tiny_model):
    status, report = check_exactness(tiny_model)
    assert (status, report["different"], report["skipped"]) == (0, 0, [])
    assert report["identical"] >= 31 and report["cache_hits"] > 0


@pytest.mark.thorough
def test_a_batch_dependent_kernel_is_caught(tiny_model):
    status, report = check_exactness(tiny_model, **planted(PLANT))
    assert (status, report["ok"]) == (1, False)
    assert any("loaded" in case["differences"] for case in report["cases"])
