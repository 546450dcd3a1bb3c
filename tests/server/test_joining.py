"""Workers that join by hand, over loopback."""

import contextlib
import socket

import pytest

from tests.support.server import FAKE_WORKER, SPAWNED, planted, running_server, running_worker
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

SECRET = {"TF_ACTOR_SECRET": "a" * 32}
MANUAL = "--tp", 2, "--launch", "manual", "--nodes", "127.0.0.1"


@contextlib.contextmanager
def waiting_server(model, *flags, environment=SECRET):
    """Also gives the flags that make a worker its rank 1."""
    flags = *MANUAL, "--control-port", 0, *flags
    with running_server(model, *flags, environment=environment, ready=False) as server:
        port = server.wait_for_log(r"Workers join at tcp://127.0.0.1:(\d+)")[1]
        server.wait_for_log("Waiting for worker 1 to join")
        yield server, ("--rank", 1, "--head", "127.0.0.1", "--control-port", port)


def last_words(job):
    assert job.wait_until_gone() == 1
    assert "Traceback" not in job.log
    return job.log.splitlines()[-1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.thorough
def test_a_worker_joins_with_the_secret_file_is_awaited_when_lost_and_ends_with_rank_0(tiny_model):
    with waiting_server(tiny_model, environment=FAKE_WORKER) as (server, rank_1):
        flags = *rank_1, "--secret-file", server.runtime_dir / "config/tf-actor/secret", "--device", "auto"
        with running_worker(*flags, environment=FAKE_WORKER) as worker:
            server.wait_until_ready()
            before = server.send(prompt="Hello", seed=1).reply()[1]["choices"]
            worker.process.terminate()
            assert worker.wait_until_gone() == 0
        server.wait_for_log("Worker 1 failed: it was told to stop")
        with running_worker(*flags, environment=FAKE_WORKER) as successor:
            server.wait_for_log("The workers are back")
            assert server.send(prompt="Hello", seed=1).reply()[1]["choices"] == before
            server.process.kill()
            assert "Lost rank 0" in last_words(successor)


@pytest.mark.thorough
def test_one_command_serves_every_rank_of_a_job(tiny_model):
    job = SECRET | SPAWNED | {"MASTER_ADDR": "localhost", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    flags = "--control-port", free_port()
    with (
        running_worker("--model", tiny_model, *flags, environment=job | {"RANK": "1"}) as worker,
        running_server(tiny_model, *flags, command="worker", environment=job | {"RANK": "0"}) as server,
    ):
        assert len(server.workers()) == len(worker.workers()) == 1
        assert server.send(prompt="Hello").reply()[0] == 200
        assert server.command("down").returncode == 0
        assert server.wait_until_gone() == worker.wait_until_gone() == 0


def assert_both_ends_say(expected, model, *worker_flags, environment=SECRET):
    with (
        waiting_server(model) as (server, rank_1),
        running_worker(*rank_1, *worker_flags, environment=environment) as worker,
    ):
        assert expected in last_words(worker)
        assert expected in last_words(server)


def test_another_version_is_refused(tiny_model, tmp_path):
    (tmp_path / "torch-0.1.dist-info").mkdir()
    (tmp_path / "torch-0.1.dist-info/METADATA").write_text("Name: torch\nVersion: 0.1\n")
    assert_both_ends_say("torch is '0.1' there", tiny_model, environment=SECRET | planted(tmp_path))


def test_another_setting_is_refused(tiny_model):
    assert_both_ends_say("parallel is 3 there and not set here", tiny_model, "--parallel", 3)


def test_another_checkpoint_is_refused(tiny_model, tmp_path):
    other = write_tiny_llama(tmp_path, seed=1)
    assert_both_ends_say("another checkpoint than rank 0: model.safetensors", tiny_model, "--model", other)


def test_a_rank_too_many_is_turned_away(tiny_model):
    with waiting_server(tiny_model) as (server, rank_1):
        with running_worker(*rank_1, "--rank", 2, environment=SECRET) as worker:
            assert "rank 0 was started with --tp 2" in last_words(worker)
        assert server.process.poll() is None


def test_a_worker_with_another_secret_stays_a_missing_rank(tiny_model):
    limit = "--join-timeout-s", 5
    with (
        waiting_server(tiny_model, *limit) as (server, rank_1),
        running_worker(*rank_1, *limit, environment={"TF_ACTOR_SECRET": "b" * 32}) as stranger,
    ):
        assert "Worker 1 did not join within 5 s" in last_words(server)
        assert "that this node has its secret" in last_words(stranger)
        assert "has joined" not in server.log
