"""The three promises, as checks of order and values on any real server."""

import json

from tests.support.server import endless_reply, is_decoding, is_mid_prefill, long_prompt, wait_for
from tf_actor.protocol.pages import pages_for


def assert_a_stream_advances_during_a_prefill(server):
    seen = set()

    def stream_advanced_twice():
        stream, prompt = sorted(server.requests(), key=lambda request: request["prompt_tokens"])
        assert prompt["generated_tokens"] == 0
        seen.add((prompt["prefilled_tokens"], stream["generated_tokens"]))
        return all(len(set(counts)) > 2 for counts in zip(*seen, strict=True))

    with server.send(**endless_reply()):
        server.wait_for_request(is_decoding)
        with server.send(**long_prompt()):
            server.wait_for_request(is_mid_prefill)
            wait_for(stream_advanced_twice, "both to advance")
    server.wait_until_idle()


def assert_a_hang_up_cancels_a_prefill(server):
    cached_before = server.stats()["pages_cached"]
    with server.send(**long_prompt()):
        server.wait_for_request(is_mid_prefill)
    server.wait_until_idle()
    assert server.stats()["pages_cached"] - cached_before < pages_for(8000) // 2
    assert server.send(prompt="Hello", max_tokens=2).reply()[0] == 200


def sample_of(recording, step, folder):
    """A recording with every so many of its cases, and their number."""
    whole, sample = json.loads(recording.read_text()), folder / "sample.json"
    cases = whole["cases"][::step]
    sample.write_text(json.dumps(whole | {"cases": cases}))
    return sample, len(cases)
