"""Two real workers on loopback, of which one lets the other down as they start."""

import time
from pathlib import Path

import pytest

from tests.support.server import planted, running_server, wait_for

FAULTY = planted(Path(__file__).with_name("faulty_peer"))
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("fault", "patience", "expected"),
    [
        (
            "never answers",
            2,
            "Worker 0 lost the other workers: the first collective got no answer within 2 s",
        ),
        pytest.param("never connects", 2, "the first collective got no answer within 2 s", marks=thorough),
        pytest.param("never answers", None, "the first collective got no answer within 40 s", marks=thorough),
        pytest.param("garbles", None, "arrived changed", marks=thorough),
        pytest.param("never loads", None, "Worker 1 did not get on with loading", marks=thorough),
    ],
)
def test_the_start_ends_with_the_cause_within_a_minute(tiny_model, fault, patience, expected):
    environment = FAULTY | {"FAULT": fault}
    flags = "--tp", 2, "--load-timeout-s", 5, *(("--connect-timeout-s", patience) if patience else ())
    with running_server(tiny_model, *flags, environment=environment, ready=False) as server:
        wait_for(lambda: len(server.workers()) == 2, "the workers to start")
        began = time.monotonic()
        assert server.wait_until_gone() == 1 and time.monotonic() - began < 60
        assert expected in server.log and "Traceback" not in server.log
        assert ("Loading weights" in server.log) == (fault == "never loads")
