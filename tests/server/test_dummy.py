"""`--load-format dummy` on the real server, from a folder that holds nothing but config.json."""

import json
import shutil
import urllib.request

import pytest

from tests.server.test_joining import SECRET, waiting_server
from tests.support.backends import running_router
from tests.support.pictures import noise, question
from tests.support.server import running_server, running_worker, seeded_reply, wait_for
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V41, write_deepseek

DUMMY = "--load-format", "dummy", "--max-model-len", 1024, "--max-gap-ms", 500, "--parallel", 2
BODY = seeded_reply(6, prompt=[50 + at * at % 200 for at in range(90)])
HELLO = [{"role": "user", "content": "Héllo"}]


def only_config(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


def get(server, path):
    with urllib.request.urlopen(f"{server.url}/{path}") as response:
        return json.load(response)


def chat(server, messages=HELLO):
    body = {"messages": messages, "max_tokens": 5, "ignore_eos": True, "seed": 1}
    status, reply = server.send("/v1/chat/completions", **body).reply()
    assert status == 200 and reply["usage"]["completion_tokens"] == 5, reply
    return reply


def test_a_config_alone_is_served_and_said_to_be_random(tiny_model, tmp_path):
    with running_server(only_config(tiny_model, tmp_path / "model"), *DUMMY) as server:
        assert "The weights are RANDOM" in server.log
        assert get(server, "models")["data"][0]["load_format"] == "dummy"
        assert chat(server)["choices"][0]["message"]["content"]
        tokens = server.send("/tokenize", prompt="Héllo").reply()[1]["tokens"]
        assert len(tokens) == 6 and server.send("/detokenize", tokens=tokens).reply()[1]["prompt"] == "Héllo"


@pytest.mark.thorough
def test_random_weights_never_pass_for_the_real_ones(tiny_model):
    with running_server(tiny_model, *DUMMY) as dummy, running_server(tiny_model, *DUMMY[2:]) as real:
        assert "load_format" not in get(real, "models")["data"][0] and "RANDOM" not in real.log
        assert get(dummy, "capacity")["fingerprint"] != get(real, "capacity")["fingerprint"]
        assert dummy.send(**BODY).tokens() != real.send(**BODY).tokens()
        with running_router("--backend", dummy.url, "--backend", real.url) as router:
            wait_for(lambda: "with random weights" in router.log, "the router to refuse one")
            states = [each["state"] for each in router.admin({"op": "backends"})["backends"]]
            assert states.count("up") == 1


@pytest.mark.thorough
def test_a_joining_rank_makes_up_the_exl3_weights_and_engram_rows_that_one_rank_does(tmp_path):
    model = only_config(write_deepseek(tmp_path / "pack", SHORT_V41, "exl3"), tmp_path / "model")
    with running_server(model, *DUMMY) as single:
        expected = single.send(**BODY).tokens(), chat(single)["choices"]
    with waiting_server(model, *DUMMY) as (pair, rank_1), running_worker(*rank_1, environment=SECRET):
        pair.wait_until_ready()
        assert (pair.send(**BODY).tokens(), chat(pair)["choices"]) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["tiny_vision_model", "tiny_native_vision_model"])
def test_a_random_vision_model_sees_its_picture(request, model, tmp_path):
    with running_server(only_config(request.getfixturevalue(model), tmp_path / "model"), *DUMMY) as server:
        bodies = [
            {"messages": question(noise(60, 50, seed=seed), "What?"), "logprobs": True} for seed in (0, 1)
        ]
        replies = [
            server.send("/v1/chat/completions", **body, max_tokens=2, seed=1).reply()[1] for body in bodies
        ]
        assert replies[0]["choices"][0]["logprobs"] != replies[1]["choices"][0]["logprobs"]


@pytest.mark.thorough
def test_pools_with_random_weights_are_routed(tiny_model, tmp_path):
    recipe, model = tmp_path / "recipe.toml", only_config(tiny_model, tmp_path / "model")
    recipe.write_text('version = 1\n[workers]\ndevice = "cpu"\nthreads = 1\n[pools.long]\n[pools.short]\n')
    with running_router("--recipe", recipe, "--model", model, *DUMMY, command="up") as router:
        assert get(router, "models")["data"][0]["load_format"] == "dummy"
        assert chat(router)["usage"]["prompt_tokens"] > 6
        assert "The weights are RANDOM" in router.log and "tokenizer" not in router.log
