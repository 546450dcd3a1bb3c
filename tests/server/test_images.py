"""A picture gets the same reply, bit for bit, however a real server schedules it."""

import pytest

from tests.support.pictures import noise, question
from tests.support.server import endless_reply, is_decoding, running_server


def describe(server, picture, **options):
    body = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    with server.send(
        "/v1/chat/completions", messages=question(picture, "What is it?"), **body | options
    ) as call:
        status, reply = call.reply()
    assert status == 200, reply
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.thorough
def test_slices_the_cache_and_a_second_worker_change_no_bit(tiny_vision_model):
    picture = noise(120, 110)
    with running_server(tiny_vision_model, "--policy", "whole") as server:
        whole, cached = describe(server, picture)
        assert cached == 0
        assert describe(server, picture) == (whole, 320)
        other, cached = describe(server, noise(120, 110, seed=1))
        assert other != whole and cached == 0

    flags = "--tp", 2, "--max-gap-ms", 10, "--max-num-batched-tokens", 50, "--parallel", 4
    with running_server(tiny_vision_model, *flags) as server, server.send(**endless_reply()):
        server.wait_for_request(is_decoding)
        assert describe(server, picture, n=2)[0] == whole
