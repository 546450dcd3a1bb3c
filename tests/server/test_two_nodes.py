"""The recipe `spark2` across two network namespaces, through a real sshd."""

import contextlib
import re
import signal

import pytest

from tests.support.nodes import serving_spark2
from tests.support.server import is_decoding, is_mid_prefill, seeded_reply, wait_for

LONG_PROMPT = [3 + index * 7 % 250 for index in range(4000)]
# Small chunks make a prefill last long enough to be hit.
FLAGS = "--max-restarts", 100, "--max-num-batched-tokens", 128
REMOTE = "Worker 1 on 192.0.2.2"
SILENT = f"{REMOTE} has been silent"


@contextlib.contextmanager
def two_streams(server):
    """Enters while one is in prefill and the other decodes."""
    with server.send(**seeded_reply(8, prompt=LONG_PROMPT)) as long, server.send(**seeded_reply(60)) as short:
        server.wait_for_request(is_decoding)
        server.wait_for_request(is_mid_prefill)
        yield long, short


def signalling(find, number):
    @contextlib.contextmanager
    def fault(nodes):
        find(nodes).send_signal(number)
        yield

    return fault


def head_worker(nodes):
    [worker] = nodes.head.workers()
    return worker


def remote_worker(nodes):
    [worker] = nodes.remote.workers()
    return worker


@contextlib.contextmanager
def cut_link(nodes):
    nodes.remote.set_link("down")
    try:
        yield
    finally:
        nodes.remote.set_link("up")


@contextlib.contextmanager
def stop_agent(nodes):
    """Its worker would go on and finish the streams, so it stops too, as on a frozen node."""
    worker = remote_worker(nodes)
    worker.parent().suspend()
    worker.suspend()
    yield


def agent(nodes):
    return remote_worker(nodes).parent()


FAULTS = {
    "kill-head-worker": (signalling(head_worker, signal.SIGKILL), "Worker 0 was killed by SIGKILL"),
    "stop-head-worker": (signalling(head_worker, signal.SIGSTOP), "Worker 0 hangs: it was stopped"),
    "kill-remote-worker": (signalling(remote_worker, signal.SIGKILL), f"{REMOTE} was killed by SIGKILL"),
    "stop-remote-worker": (signalling(remote_worker, signal.SIGSTOP), f"{REMOTE} hangs: it was stopped"),
    "kill-agent": (signalling(agent, signal.SIGKILL), f"{REMOTE} lost its ssh session"),
    "stop-agent": (stop_agent, SILENT),
    "cut-link": (cut_link, SILENT),
}
CASES = [
    pytest.param(
        *case,
        id=name,
        marks=() if name == "kill-remote-worker" else pytest.mark.thorough,
    )
    for name, case in FAULTS.items()
]


@pytest.fixture(scope="class")
def cluster(tiny_model):
    with serving_spark2(tiny_model, *FLAGS) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def undisturbed(cluster):
    with two_streams(cluster[1]) as calls:
        outputs = [call.tokens() for call in calls]
    assert list(map(len, outputs)) == [8, 60]
    return outputs


class TestOneServer:
    """The last test stops it."""

    def test_the_remote_log_reaches_rank_0(self, cluster):
        _, server = cluster
        assert "[worker 1 on 192.0.2.2] Joined rank 0 at tcp://192.0.2.1:29600." in server.log

    def test_ranks_listen_on_the_link_only(self, cluster):
        nodes, server = cluster
        on_head = [end for end in nodes.head.listening() if end != ("127.0.0.1", server.port)]
        on_remote = [end for end in nodes.remote.listening() if end[1] != 22]
        assert len(on_head) >= 3  # the control port, torch's store and gloo
        assert {address for address, _ in on_head} == {nodes.head.address}
        assert {address for address, _ in on_remote} == {nodes.remote.address}

    @pytest.mark.parametrize(("fault", "cause"), CASES)
    def test_streams_in_prefill_and_in_decode_survive(self, cluster, undisturbed, fault, cause):
        nodes, server = cluster
        before, log_length = len(nodes.processes()), len(server.log)
        with two_streams(server) as calls:
            with fault(nodes):
                server.wait_for_log("Restarting the workers", log_length)
                wait_for(lambda: server.health() == 503, "/health to tell")
                assert server.send(prompt="Hello").reply()[0] == 503
                generated = sorted(request["generated_tokens"] for request in server.requests())
                assert generated[0] == 0 < generated[1], "the fault missed the prefill or the decode"
            assert [call.tokens() for call in calls] == undisturbed
        server.wait_for_log("The workers are back", log_length)
        [error] = re.findall("ERROR (.*)", server.log[log_length:])
        assert error.startswith(cause)
        assert server.health() == 200
        wait_for(lambda: len(nodes.processes()) == before, "the stray processes to end")
        assert "Traceback" not in server.log[log_length:]

    def test_down_leaves_nothing_on_either_node(self, cluster):
        nodes, server = cluster
        assert server.command("down").returncode == 0
        assert nodes.head.workers() == nodes.remote.workers() == []
        assert server.wait_until_gone() == 0
        wait_for(lambda: not nodes.processes(), "both nodes to be empty")


@pytest.mark.thorough
def test_no_command_line_has_the_secret_and_nothing_outlives_a_killed_rank_0(tiny_model, tmp_path):
    with serving_spark2(tiny_model, before_remote_command=f"tee -a {tmp_path}/input | ") as (nodes, server):
        secret = (tmp_path / "input").read_text().strip()
        assert len(secret) >= 32 and secret not in server.log
        assert [each for each in nodes.processes() if secret in " ".join(each.cmdline())] == []
        assert len(nodes.remote.workers()) == 1
        server.process.kill()
        wait_for(lambda: not nodes.processes(), "both nodes to be empty")
