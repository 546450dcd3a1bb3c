"""A small random DeepSeek-V4.1 pack in the EXL3 layout, on one rank and as `spark2` across two nodes."""

import json
from pathlib import Path

import pytest

from tests.support.nodes import serving_spark2
from tests.support.promises import (
    assert_a_hang_up_cancels_a_prefill,
    assert_a_stream_advances_during_a_prefill,
    sample_of,
)
from tests.support.server import (
    is_decoding,
    is_mid_prefill,
    planted,
    run_exact,
    running_server,
    seeded_reply,
    wait_for,
)
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V41, write_deepseek

SLOW_DISK = Path(__file__).with_name("slow_disk")
FLAGS = "--max-gap-ms", 500, "--max-num-batched-tokens", 128
LIGHT_LOAD = "--load-tokens", 600
PROMPT = [50 + at * at % 200 for at in range(2000)]
BODIES = [seeded_reply(8, prompt=PROMPT[:length], cache_salt=str(length)) for length in (2000, 45, 333)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepseek")


@pytest.fixture(scope="module")
def pack(folder):
    return write_deepseek(folder / "pack", SHORT_V41, "exl3")


@pytest.fixture(scope="module")
def single(pack, folder):
    environment = planted(SLOW_DISK) | {"STALLED": str(folder / "stalled")}
    with running_server(pack, "--kv-cache-tokens", 2304, environment=environment) as server:
        yield server


def test_a_prompt_that_waits_for_the_disk_holds_up_no_stream(single, folder):
    undisturbed = single.send(**seeded_reply(4, prompt=PROMPT[:900])).tokens()
    stalled = folder / "stalled"

    def progress():
        stream, prompt = sorted(single.requests(), key=lambda request: request["prompt_tokens"])
        assert prompt["prefilled_tokens"] == 0
        return stream["generated_tokens"]

    with single.send(**seeded_reply(1300)):
        single.wait_for_request(is_decoding)
        stalled.touch()
        try:
            waiting = single.send(**seeded_reply(4, prompt=PROMPT[:900]))
            wait_for(stalled.with_suffix(".noticed").exists, "a read to wait")
            before = progress()
            wait_for(lambda: progress() > before + 20, "the stream to go on")
        finally:
            stalled.unlink()
    assert waiting.tokens() == undisturbed


@pytest.mark.thorough
def test_evicted_streams_go_on_with_the_same_bits(single):
    bodies = [seeded_reply(330, prompt=PROMPT[start : start + 601]) for start in range(3)]
    alone = [single.send(**body | {"cache_salt": "alone"}).tokens() for body in bodies]
    assert single.stats()["evictions"] == 0
    assert [call.tokens() for call in [single.send(**body) for body in bodies]] == alone
    assert single.stats()["evictions"] > 0


def test_a_chat_makes_the_call_that_it_must(single):
    parameters = {
        "type": "object",
        "properties": {"loud": {"type": "boolean"}},
        "required": ["loud"],
        "additionalProperties": False,
    }
    reply = single.openai().chat.completions.create(
        model=single.model,
        messages=[{"role": "user", "content": "Ring the bell."}],
        tools=[{"type": "function", "function": {"name": "ring", "parameters": parameters}}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=1,
        max_tokens=300,
    )
    [call] = reply.choices[0].message.tool_calls
    assert call.function.name == "ring"
    assert json.loads(call.function.arguments) in ({"loud": True}, {"loud": False})


@pytest.mark.thorough
class TestTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def expected(single):
        """Asked before this thread moves into a namespace."""
        return [single.send(**body).tokens() for body in BODIES]

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(pack, expected):
        with serving_spark2(pack, *FLAGS) as cluster:
            yield cluster

    def test_a_stream_gets_tokens_during_a_long_prefill(self, cluster):
        assert_a_stream_advances_during_a_prefill(cluster[1])

    def test_a_hang_up_cancels_a_prefill(self, cluster):
        assert_a_hang_up_cancels_a_prefill(cluster[1])

    def test_a_batch_a_crash_and_a_cache_hit_give_the_bits_of_one_rank(self, cluster, expected):
        nodes, server = cluster
        calls = [server.send(**body) for body in BODIES]
        server.wait_for_request(
            lambda request: is_mid_prefill(request) and request["prompt_tokens"] == len(PROMPT)
        )
        [worker] = nodes.remote.workers()
        worker.kill()
        assert [call.tokens() for call in calls] == expected
        assert "The workers are back" in server.log
        assert server.send(**BODIES[0]).tokens() == expected[0]
        server.wait_for_log("cached_tokens=1984")


@pytest.mark.thorough
def test_exact_finds_two_nodes_identical_to_one_rank(single, pack, tmp_path):
    run_exact(single, *LIGHT_LOAD, "--record", tmp_path / "one-rank.json")
    sample, cases = sample_of(tmp_path / "one-rank.json", 3, tmp_path)
    with serving_spark2(pack, *FLAGS) as (_, server):
        report = run_exact(server, *LIGHT_LOAD, "--compare", sample)
    assert report["identical"] == cases and report["cache_hits"] > 0
