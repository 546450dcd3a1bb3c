"""The scheduler's settings, through the real server."""

import pytest

from tests.support.checkpoints import real_checkpoint
from tests.support.server import endless_reply, is_decoding, run_exact, running_server, seeded_reply


@pytest.fixture(scope="module")
def recording(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "deadline.json"
    with running_server(tiny_model, "--max-gap-ms", 5) as server:  # tight, so that chunks are really sliced
        run_exact(server, "--record", path)
    return path


@pytest.mark.parametrize(("variable", "policy"), [("0", "whole"), ("20", "interleave")])
@pytest.mark.thorough
def test_every_policy_gives_the_same_bits(tiny_model, recording, variable, policy):
    with running_server(tiny_model, environment={"TF_DS_PREFILL_INTERLEAVE_MS": variable}) as server:
        assert server.admin({"op": "get"})["settings"]["policy"] == policy
        assert run_exact(server, "--compare", recording)["cache_hits"] > 0


@pytest.mark.parametrize(
    "caching", ["--prefix-cache", pytest.param("--no-prefix-cache", marks=pytest.mark.thorough)]
)
def test_evicted_streams_go_on_with_the_same_bits(tiny_model, caching):
    bodies = [
        endless_reply(max_tokens=400, stream=False, seed=seed, logprobs=1, frequency_penalty=0.5)
        for seed in range(4)
    ]
    with running_server(tiny_model, "--kv-cache-tokens", 512, caching) as server:
        alone = [server.send(**body | {"cache_salt": "alone"}).reply()[1]["choices"] for body in bodies]
        assert server.stats()["evictions"] == 0
        calls = [server.send(**body) for body in bodies]
        assert [call.reply()[1]["choices"] for call in calls] == alone
        assert server.stats()["evictions"] > 0


def test_a_stream_that_pauses_for_another_user_goes_on_with_the_same_bits(tiny_model):
    bodies = [seeded_reply(600, seed=seed, user="flood") for seed in range(2)]
    with running_server(tiny_model, "--parallel", 2, "--no-prefix-cache") as server:
        alone = [server.send(**body).tokens() for body in bodies]
        calls = [server.send(**body) for body in bodies]
        for _ in range(10):
            assert server.send(prompt=[50], max_tokens=20, ignore_eos=True, user="visitor").reply()[0] == 200
        assert [call.tokens() for call in calls] == alone
        assert server.stats()["pauses"] > 0 == server.stats()["evictions"]


def test_what_cannot_fit_gets_400_and_a_full_queue_gets_429():
    flags = "--kv-cache-tokens", 4096, "--parallel", 1, "--max-queue", 1
    with running_server(real_checkpoint(), *flags) as small:
        status, body = small.send(prompt=[50] * 4096).reply()
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
        with small.send(**endless_reply()):
            small.wait_for_request(is_decoding)
            with small.send(**endless_reply()):
                small.wait_for_request(lambda request: request["state"] == "queued")
                assert small.send(prompt="Hello").reply()[0] == 429


def test_a_conversation_reports_its_history_as_cached_unless_salted(server):
    def ask(messages, **extra):
        return server.openai().chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=70, extra_body=extra
        )

    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    first = ask(messages)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}]
    messages += [{"role": "user", "content": "Go on."}]
    cached, salted = ask(messages), ask(messages, cache_salt="mine")
    assert cached.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 32 * 32
    assert salted.usage.prompt_tokens_details.cached_tokens == 0
    assert cached.choices == salted.choices
