"""The quantised formats and the FP8 cache on the real server."""

import json

import pytest

from tests.server.test_cache_tiers import CACHED, SMALL, ask, stop
from tests.server.test_families import REQUESTS, replies
from tests.support.server import running_server
from tf_actor.recipes.loading import load_recipe
from tf_actor.recipes.setup.shapes import PUBLISHED
from tf_actor.workers.selftest.checkpoints.formats import FORMATS
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA

SLOW = "int4", "nvfp4 and fp8, mixed", "awq", "gptq, reordered", "exl3"


@pytest.mark.parametrize(
    "name", ["fp8 cache", *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOW)]
)
def test_batches_small_chunks_two_ranks_and_the_disk_change_no_bit(tmp_path, name):
    model = FORMATS[name].write(tmp_path / "source", tmp_path / "stored", num_hidden_layers=2)
    own = [f"--{key.replace('_', '-')}={value}" for key, value in FORMATS[name].settings.items()]
    with running_server(model, *own, *SMALL) as server:
        alone, (cold, _) = replies(server, together=False), ask(server, topic=1)
    flags = *own, *SMALL, "--tp", 2, "--max-gap-ms", 500, "--max-num-batched-tokens", 40
    for cached in 0, CACHED:
        with running_server(model, *flags, "--cache-dir", tmp_path / "cache") as pair:
            assert ask(pair, topic=1) == (cold, cached)
            assert replies(pair, together=True) == alone
            stop(pair)


@pytest.mark.thorough
def test_a_cache_that_was_saved_in_16_bits_is_not_read_as_fp8(tiny_model, tmp_path):
    for dtype in "auto", "fp8":
        with running_server(tiny_model, *SMALL, "--cache-dir", tmp_path, "--kv-cache-dtype", dtype) as server:
            assert ask(server)[1] == 0
            stop(server)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["llama70b-spark", "gemma31b-pro6000", "qwen35b-spark"])
def test_a_recipe_in_nvfp4_serves_a_small_model_in_its_format(tmp_path, recipe):
    config, small = PUBLISHED[load_recipe(recipe).values["model"]], TINY_LLAMA | {"intermediate_size": 256}
    if nested := config.get("text_config"):
        narrow = {
            "num_global_key_value_heads": 1,
            "num_experts": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
        small = {"text_config": nested | small | narrow, "vision_config": None}
    config = config | small
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--recipe", recipe, "--device", "cpu", "--load-format", "dummy"
    with running_server(tmp_path, *flags, *SMALL) as server:
        assert len(server.send(**REQUESTS[1]).tokens()) >= 12
