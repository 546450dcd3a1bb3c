"""The operator's commands. `up` runs as a shell would run it, and those that only ask run in this process."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.preloading import ROOT
from tests.support.server import (
    FAKE_WORKER,
    START_SECONDS,
    endless_reply,
    planted,
    running_server,
    short_folder,
)
from tf_actor.cli.main import main


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, environment=FAKE_WORKER) as server:
        yield server


@pytest.fixture(autouse=True)
def runtime_dir(request, monkeypatch):
    """A command finds the test's server, if it has one, and no other."""
    for name in [name for name in os.environ if name.startswith("TF_ACTOR_")]:
        monkeypatch.delenv(name)
    with short_folder() as empty:
        folder = request.getfixturevalue("server").runtime_dir if "server" in request.fixturenames else empty
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
        yield folder


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        return subprocess.CompletedProcess(arguments, main([*map(str, arguments)]), *capfd.readouterr())

    return run


def up(model, *flags):
    arguments = sys.executable, "-P", "-m", "tests.support.command", "up", "--model", model, *flags
    environment = os.environ | FAKE_WORKER | planted(ROOT)
    return subprocess.run(
        [*map(str, arguments)], env=environment, capture_output=True, text=True, timeout=START_SECONDS
    )


def output_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def error_of(result):
    """All that a failed command wrote, which must be one line besides its progress."""
    assert (result.returncode, result.stdout) == (1, "")
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert line.startswith("tf-actor: ")
    return line


def test_ps_lists_a_request_and_cancel_ends_it(server, command):
    # A client that does not read is paused, so its request stays however fast the machine is.
    with server.send(**endless_reply(prompt=[50, 51, 52], logprobs=20)) as call:
        request = server.wait_for_request(lambda request: request["paused"])

        heading, row = map(str.split, output_of(command("ps")).splitlines())
        assert heading == ["ID", "STATE", "PROMPT", "CACHED", "GENERATED", "AGE", "BOUND"]
        assert row[:4] == [request["id"], "paused", "3/3", "0"]
        assert row[-1] == "100ms"
        assert [each["id"] for each in json.loads(output_of(command("ps", "--json")))] == [request["id"]]
        assert json.loads(output_of(command("stats")))["running"] == 1

        assert output_of(command("cancel", request["id"])) == f"Cancelled {request['id']}.\n"
        assert call.events()[-2]["choices"][0]["stop_reason"] == "cancelled"
    assert "No request has the id" in error_of(command("cancel", request["id"]))


def test_tune_changes_only_what_it_is_given(server, command):
    before = json.loads(output_of(command("tune")))
    after = json.loads(output_of(command("tune", "--max-gap-ms", 250)))
    assert before != after == before | {"max_gap_ms": 250, "max_gap_is_auto": False}
    assert "--decode-share cannot be '2'" in error_of(command("tune", "--decode-share", 2))
    assert server.admin({"op": "get"})["settings"] == after
    assert json.loads(output_of(command("stats")))["gap_bound_ms"] == 250
    assert "Expected auto, or a number" in error_of(command("tune", "--max-gap-ms", "soon"))
    assert json.loads(output_of(command("tune", "--max-gap-ms", "auto"))) == before


def test_down_stops_only_the_chosen_one_of_two_servers(server, tiny_model, command):
    with running_server(tiny_model, environment=FAKE_WORKER, runtime_dir=server.runtime_dir) as second:
        assert "Choose one with --port" in error_of(command("down"))
        assert output_of(command("down", "--port", second.port)) == "The server has stopped.\n"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", second.port))
        assert second.wait_until_gone() == 0
    assert output_of(command("ps", "--json")) == "[]\n"


def test_without_a_server_a_command_says_so(runtime_dir, command):
    assert "No server of yours is running" in error_of(command("ps"))
    assert "No server is listening" in error_of(command("ps", "--admin", f"ipc://{runtime_dir}/a"))


def test_a_port_or_an_admin_socket_in_use_is_left_to_its_server(server, tiny_model):
    assert "the port is in use" in error_of(up(tiny_model, "--port", server.port))
    assert "Another server has" in error_of(up(tiny_model, "--port", 0, "--admin", server.admin_endpoint))
    assert server.admin({"op": "get"})["ok"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model", "./missing"], "./missing is not a folder"),
        (["--model", "not a/hub/id"], "neither a folder nor a model"),
        (["--recipe", "missing"], "Cannot read the recipe missing"),
        (["--max-gap-ms", "soon"], "--max-gap-ms cannot be 'soon'"),
        (["--max-model-len", 9000], "more than the 8192 tokens"),
        (["--kv-cache-tokens", 10**15], "Lower --kv-cache-tokens"),
        (["--admin", "admin.sock"], "must be ipc://PATH"),
    ],
)
def test_a_failed_start_is_one_clear_line(runtime_dir, tiny_model, flags, expected):
    assert expected in error_of(up(tiny_model, "--port", 0, *flags))
    assert list(runtime_dir.glob("*/*")) == []
