"""Workers are killed on a machine that is no longer as it was at the start."""

import contextlib
import os
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support.server import (
    FAKE_WORKER,
    SPAWNED,
    START_SECONDS,
    Server,
    endless_reply,
    is_decoding,
    planted,
    running,
    running_server,
    seeded_reply,
    wait_for,
)
from tf_actor.recipes.setup.runtime import is_served
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

REPLY = seeded_reply(2000)


@contextlib.contextmanager
def unread_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"), os.fdopen(writing, "wb", buffering=0) as pipe:
        os.set_blocking(writing, False)
        while pipe.write(b"\n" * 4096):
            pass
        os.set_blocking(writing, True)
        yield pipe


def full_disk():
    return Path("/dev/full").open("wb")


@contextlib.contextmanager
def server_without_log(model, output, cwd, environment):
    """It is found by its admin socket, whose name has the port."""
    arguments = "up", "--model", model, "--port", 0, "--device", "cpu", "--threads", 1
    with running(partial(Server, output=output, cwd=cwd), arguments, environment, None) as server:
        [socket] = wait_for(lambda: [*server.socket_folder.glob("admin-*")], "the socket", START_SECONDS)
        server.admin_endpoint, server.port = f"ipc://{socket}", int(socket.name.removeprefix("admin-"))
        server.model = str(model)
        wait_for(lambda: server.health() == 200, "the server to be ready", START_SECONDS)
        yield server


@contextlib.contextmanager
def stream_whose_worker_is_killed(server, beforehand=lambda: None, reply=REPLY):
    """The worker is stopped first, so that the stream cannot end while the machine is being changed."""
    with server.send(**reply) as call:
        server.wait_for_request(is_decoding)
        worker = server.workers()[-1]
        worker.suspend()
        assert server.requests(), "the stream ended too soon"
        beforehand()
        with contextlib.suppress(psutil.NoSuchProcess):  # the supervisor may have been quicker
            worker.kill()
        yield call


@pytest.mark.parametrize(
    ("bad_log", "environment"),
    [(unread_pipe, FAKE_WORKER), (full_disk, SPAWNED)],
    ids=["unread pipe", "full disk and a real worker"],
)
def test_without_a_log_sockets_or_a_directory_a_killed_worker_costs_no_token(
    tiny_model, tmp_path, bad_log, environment
):
    def clean_up():
        shutil.rmtree(server.socket_folder)
        tmp_path.rmdir()

    with bad_log() as output, server_without_log(tiny_model, output, tmp_path, environment) as server:
        undisturbed = server.send(**REPLY).tokens()
        with stream_whose_worker_is_killed(server, clean_up) as call:
            assert call.tokens() == undisturbed
        wait_for(lambda: is_served(server.admin_endpoint), "the admin socket to be made again")
        assert server.admin({"op": "down"})["ok"]
        assert server.wait_until_gone() == 0
        assert list(server.socket_folder.iterdir()) == []


def test_replaced_weights_change_no_token_and_end_the_streams_at_a_restart(tmp_path):
    model, other = (write_tiny_llama(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    with running_server(model) as server:
        before = server.send(**seeded_reply(20)).tokens()
        shutil.copy(other / "model.safetensors", model)
        assert server.send(**seeded_reply(20)).tokens() == before
        with stream_whose_worker_is_killed(server) as call:
            *_, error, _ = call.events()
        assert error["error"]["message"]
        assert server.wait_until_gone() == 1
        assert f"{model}/model.safetensors has changed since" in server.log.splitlines()[-1]
        assert "The workers are back" not in server.log


@pytest.mark.thorough
def test_a_restart_waits_for_memory_and_makes_do_with_less(tiny_model):
    with running_server(tiny_model, environment=planted(Path(__file__).with_name("less_memory"))) as server:
        undisturbed = server.send(**REPLY).tokens()
        assert server.stats()["pages"] == 1000
        with stream_whose_worker_is_killed(server) as call:
            assert call.tokens() == undisturbed
        assert server.stats()["pages"] == 300
        assert "room for a KV cache of 320 tokens" in server.log


@pytest.mark.thorough
def test_a_preparer_that_cannot_be_replaced_drains_the_server(tmp_path):
    with running_server(write_tiny_llama(tmp_path), "--drain-s", 3600, environment=FAKE_WORKER) as server:
        with server.send(**endless_reply(logprobs=20)) as call:  # it is paused until its client reads
            server.wait_for_request(is_decoding)
            (tmp_path / "tokenizer_config.json").write_text("{}")
            [small] = [each for each in server.processes() if each.nice() == os.nice(0) + 2]
            small.kill()
            assert server.send(prompt="Hello").reply()[0] == 503
            server.wait_for_log("Stopping: A preparer cannot be restarted")
            assert len(call.tokens()) == endless_reply()["max_tokens"]
        assert server.wait_until_gone() == 1
        assert "tokenizer_config.json has changed" in server.log.splitlines()[-1]


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [("--tp", 2), ("--load-format", "dummy")], ids=["store", "stand-in"])
def test_the_files_in_the_servers_folder_are_made_again(tiny_model, flags):
    reply = seeded_reply(200)
    with running_server(tiny_model, *flags) as server:
        undisturbed = server.send(**reply).tokens()
        for beforehand in (lambda: None, partial(shutil.rmtree, server.socket_folder)):
            with stream_whose_worker_is_killed(server, beforehand, reply) as call:
                assert call.tokens() == undisturbed
        assert server.log.count("The workers are back") == 2
