"""A reply that follows a grammar is as exact as any other."""

import json

import pytest

from tests.support.server import endless_reply, running_server
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

DIGITS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 0, "maximum": 9},
    "minItems": 150,
    "maxItems": 150,
}
REQUEST = {
    "prompt": [50] * 40,
    "max_tokens": 600,
    "seed": 7,
    "logprobs": 2,
    "stream": True,
    "response_format": {"type": "json_schema", "json_schema": {"schema": DIGITS}},
}


@pytest.mark.thorough
def test_through_an_eviction_a_crash_and_two_ranks(tmp_path):
    model = write_tiny_llama(tmp_path, num_hidden_layers=2)
    with running_server(model, "--kv-cache-tokens", 768, "--no-prefix-cache", "--no-speculate") as server:
        expected = server.send(**REQUEST).tokens()
        assert len(json.loads("".join(token for token, *_ in expected[:-1]))) == 150

        with (
            server.send(**endless_reply(prompt=[50] * 200, max_tokens=560, priority=-1)) as rival,
            server.send(**REQUEST) as call,
        ):
            assert call.tokens() == expected
            rival.events()
        assert server.stats()["evictions"] > 0

    with running_server(model, "--tp", 2) as server, server.send(**REQUEST) as call:
        server.wait_for_request(lambda request: request["generated_tokens"] > 20)
        server.workers()[0].kill()
        assert call.tokens() == expected
        assert server.log.lower().count("restart")
