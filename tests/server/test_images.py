"""A picture gets the same reply, bit for bit, however a real server schedules it."""

import pytest

from tests.support.pictures import noise, question
from tests.support.server import endless_reply, is_decoding, running_server
from tf_actor.workers.selftest.checkpoints.vision import TINY_IMAGE_TOKEN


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


def compare(server, *parts, **options):
    body = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    with server.send("/v1/chat/completions", messages=question(*parts), **body | options) as call:
        status, reply = call.reply()
    assert status == 200, reply
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.thorough
def test_pictures_of_any_shape_keep_their_bits_after_any_hit_and_on_two_workers(tiny_native_vision_model):
    """They take 112, 22 and 100 tokens, so under this limit the third needs the room of the first two."""
    wide, tall, square = noise(200, 120), noise(20, 90, seed=1), noise(80, 80, seed=2)
    pictures = wide, "And two more of them:", tall, square
    inside, after = (*pictures, "?"), (*pictures, "What differs? " * 9)
    limit = "--max-image-tokens", 140
    with running_server(tiny_native_vision_model, *limit, "--policy", "whole") as server:
        wholes = [
            compare(server, *parts, cache_salt=str(index)) for index, parts in enumerate([inside, after])
        ]
        assert [cached for _, cached in wholes] == [0, 0]
        again = [
            compare(server, *parts, cache_salt=str(index)) for index, parts in enumerate([inside, after])
        ]
        assert [logprobs for logprobs, _ in again] == [logprobs for logprobs, _ in wholes]
        tokens = server.send("/tokenize", messages=question(*inside)).reply()[1]["tokens"]
        early, late = (cached for _, cached in again)
        assert tokens[early - 1] == tokens[early] == TINY_IMAGE_TOKEN and late > len(tokens)

    flags = "--tp", 2, "--max-gap-ms", 10, "--max-num-batched-tokens", 50, "--parallel", 4
    with running_server(tiny_native_vision_model, *limit, *flags) as server, server.send(**endless_reply()):
        server.wait_for_request(is_decoding)
        sliced = [compare(server, *parts, n=2)[0] for parts in (inside, after)]
        assert sliced == [logprobs for logprobs, _ in wholes]
