"""The whole server on the Triton kernels: on a GPU if there is one, and else interpreted."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.interpreter import needs_triton
from tests.support.references import assert_agrees
from tests.support.server import run_exact, running_server
from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

ON_GPU = torch.cuda.is_available()
QUICK = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("quick_interpreter")), os.environ.get("PYTHONPATH")])
)
ENVIRONMENT = {} if ON_GPU else {"TRITON_INTERPRET": "1", "PYTHONPATH": QUICK}
# `exact` keeps every slot busy, so there are few. Three streams make a round that is padded to four.
# The interpreter's context skips exact's long cases. Under a tighter bound it would get tiny chunks, and take minutes.
FLAGS = (
    ("--device", "cuda", "--parallel", 16)
    if ON_GPU
    else ("--device", "cuda", "--max-model-len", 300, "--parallel", 4, "--max-gap-ms", 5000)
)

pytestmark = [
    needs_triton,
    pytest.mark.thorough,
    pytest.mark.parametrize("back_end", ["cuda" if ON_GPU else "interpreted"]),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
    return write_tiny_llama(
        tmp_path_factory.mktemp("triton"), **shape, num_attention_heads=2, num_key_value_heads=1
    )


@pytest.fixture(scope="module")
def triton_server(model):
    with running_server(model, *FLAGS, environment=ENVIRONMENT) as server:
        yield server


def test_logprobs_match_transformers(triton_server, model, back_end):
    prompt = [index * index % 250 for index in range(254)]  # its reply crosses a page and a segment
    body = {
        "max_tokens": 5,
        "temperature": 0,
        "logprobs": 20,
        "ignore_eos": True,
        "return_tokens_as_token_ids": True,
    }
    logprobs = triton_server.send(prompt=prompt, **body).reply()[1]["choices"][0]["logprobs"]
    steps = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    reply = [
        SampledToken(_id(token), logprob, tuple((_id(other), value) for other, value in top.items()))
        for token, logprob, top in steps
    ]
    assert len(reply) == 5
    assert_agrees(model, prompt, reply, torch.bfloat16)


def _id(token):
    return int(token.removeprefix("token_id:"))


def test_load_and_caching_change_no_bit(triton_server, back_end):
    if ON_GPU:
        assert run_exact(triton_server)["identical"] >= 31
        return
    bodies = [
        {"prompt": [50 + at % 90 for at in range(length)], "max_tokens": 5, "logprobs": 3, "ignore_eos": True}
        | sampling
        for length, sampling in [
            (1, {"temperature": 0}),
            (31, {"seed": 1, "top_k": 20, "frequency_penalty": 0.5}),
            (65, {"seed": 2, "top_p": 0.8}),
        ]
    ]
    alone = [triton_server.send(**body, cache_salt="alone").reply()[1]["choices"] for body in bodies]
    for cached in (0, 64):
        calls = [triton_server.send(**body, cache_salt="together") for body in bodies]
        with triton_server.send(prompt=[60] * 290, max_tokens=1, cache_salt=f"load {cached}"):
            replies = [call.reply()[1] for call in calls]
        assert [reply["choices"] for reply in replies] == alone
        assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_two_ranks_give_the_bits_of_one(triton_server, model, back_end):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    small = "--parallel", 1, "--max-model-len", 40  # the interpreter is slow to time a device
    body = {"prompt": list(range(40, 74)), "max_tokens": 4, "seed": 5, "logprobs": 5, "ignore_eos": True}
    expected = triton_server.send(**body).reply()[1]["choices"]
    with running_server(model, *FLAGS, "--tp", 2, *small, environment=ENVIRONMENT) as pair:
        assert pair.send(**body).reply()[1]["choices"] == expected
