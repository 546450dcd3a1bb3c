"""Qwen3.5 sees pictures of several shapes as transformers does, and no cut or ride changes a bit."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.driver import Driver
from tests.support.pictures import noise
from tests.support.references import assert_agrees
from tests.workers.conftest import cpu_kernels
from tests.workers.test_vision import encode, prepared
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import Grouped
from tf_actor.protocol.families.registry import footprint_of, read_model_spec
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.settings import ModelSettings, Settings
from tf_actor.protocol.steps import LAYER_STEPS
from tf_actor.recipes.setup.fetching import describe_model
from tf_actor.recipes.setup.shapes import fetch_shape
from tf_actor.workers.selftest.checkpoints.formats import write_quantised
from tf_actor.workers.selftest.checkpoints.quantisers import as_fp8, as_grouped, as_nvfp4, by_pattern
from tf_actor.workers.selftest.checkpoints.vision import TINY_IMAGE_TOKEN, write_tiny_qwen3_5
from tf_actor.workers.selftest.choices import noting_choices

PICTURES = noise(200, 120), noise(20, 90, seed=1), noise(3, 3, seed=2)
PARTS = "Compare", PICTURES[0], "with", *PICTURES[1:], "and say what differs. " * 6
STEPS = 24


def begin(driver, slot, tokens, tiles, **cutting):
    driver.open(slot, tokens, grids=tuple(tile.grid for tile in tiles))
    encode(driver, slot, tiles, **cutting)


def reply_to(driver, tokens, tiles, count=STEPS):
    begin(driver, 0, tokens, tiles)
    return [driver.prefill(0, len(tokens)), *driver.decode(0, len(tokens), count - 1)]


def assert_sees_as_transformers(kernels, folder, tokens, reply, choices):
    from transformers import Qwen2VLImageProcessorPil

    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(list(PICTURES), return_tensors="pt")
    is_image = [token == TINY_IMAGE_TOKEN for token in tokens] + [False] * (len(reply) - 1)
    kinds = torch.tensor([is_image]).int()
    assert_agrees(folder, tokens, reply, kernels.activation_dtype, choices, **inputs, mm_token_type_ids=kinds)


@pytest.mark.cases_without_gpu(0)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_pictures_and_the_text_after_them_give_the_logprobs_of_transformers(kernels, tmp_path, family):
    folder = write_tiny_qwen3_5(tmp_path, family, head_dim=32)
    (tokens, tiles), driver = prepared(folder, *PARTS), Driver(kernels, folder)
    with noting_choices(driver.runner, 0) as choices:
        reply = reply_to(driver, tokens, tiles)
    assert len({tile.length for tile in tiles}) == len(PICTURES) and driver.load.spec.unknown_keys == ()
    assert_sees_as_transformers(kernels, folder, tokens, reply, choices)


@pytest.mark.cases_without_gpu(0)
def test_other_work_may_come_between_any_two_steps(kernels, tiny_native_vision_model):
    tokens, tiles = prepared(tiny_native_vision_model, *PARTS)
    driver = Driver(kernels, tiny_native_vision_model)
    reply, text = reply_to(driver, tokens, tiles, 4), driver.generate([5, 6, 7], 1, slot=1)

    def run_a_text():
        assert driver.generate([5, 6, 7], 1, slot=1) == text

    begin(driver, 2, tokens, tiles, cuts=range(1, 100, 2), between=run_a_text)
    assert [driver.prefill(2, len(tokens), chunk=7), *driver.decode(2, len(tokens), 3)] == reply
    # A slot forgets its tiles and their coordinates.
    assert driver.generate(tokens, 2, slot=0) == driver.generate(tokens, 2, slot=3) != reply[:2]


def test_only_rides_without_a_tile_are_replayed_and_none_changes_a_bit(tiny_native_vision_model, monkeypatch):
    tokens, tiles = prepared(tiny_native_vision_model, *PARTS)
    driver = Driver(cpu_kernels(2), tiny_native_vision_model)
    expected, replayed = reply_to(driver, tokens, tiles, 1), []
    batches = driver.runner.passes.batches
    describe = batches.describe_like_a_round
    monkeypatch.setattr(
        batches, "describe_like_a_round", lambda groups: replayed.append(groups[1].start) or describe(groups)
    )
    driver.generate([5, 6, 7], 1, slot=1)
    begin(driver, 0, tokens, tiles)
    starts, steps = range(0, len(tokens), 7), range(driver.load.spec.layers * LAYER_STEPS)
    for index, start in enumerate(starts):
        chunk = Rows(0, start, min(7, len(tokens) - start), start == starts[-1])
        drawn = driver.run_steps([Rows.of_round(1, 3 + index)], [chunk], steps)
    assert [drawn[0]] == expected
    assert replayed == [start for start in starts if TINY_IMAGE_TOKEN not in tokens[start : start + 7]]


@pytest.mark.parametrize(
    ("config", "quantiser"),
    [
        ({"quant_method": "gptq", "group_size": 32}, as_grouped(Grouped("gptq", 4, 32))),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, as_fp8("weight_scale_inv", (32, 32))),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, as_nvfp4(True)),
    ],
    ids=["gptq", "fp8", "nvfp4"],
)
def test_a_quantised_tower_gives_the_logprobs_of_its_unpacked_weights(tmp_path, config, quantiser):
    source = write_tiny_qwen3_5(tmp_path / "source", num_hidden_layers=2)
    quantise = by_pattern({r"visual\.(.*(qkv|attn\.proj|linear_fc1)|merger\.linear_fc2)\.weight": quantiser})
    folder = write_quantised(source, tmp_path / "stored", config, quantise)
    prompt = prepared(source, PICTURES[1], "?")
    ours, unpacked = (reply_to(Driver(cpu_kernels(2), each), *prompt, 3) for each in (folder, source))
    assert [each.token for each in ours] == [each.token for each in unpacked]
    assert [each.logprob for each in ours] == pytest.approx([each.logprob for each in unpacked], abs=0.01)


def with_tower_renamed(source, folder, prefix):
    """With None, the tower is left out."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    tower = {name.partition("visual.")[2]: tensors.pop(name) for name in [*tensors] if "visual." in name}
    save_file(
        tensors | {prefix + name: tower[name] for name in tower if prefix}, folder / "model.safetensors"
    )
    return folder


def test_the_tower_is_found_under_each_of_its_names(tiny_native_vision_model, tmp_path):
    prompt, prefixes = (
        prepared(tiny_native_vision_model, PICTURES[2]),
        ("model.", "", "model.language_model."),
    )
    folders = [
        with_tower_renamed(tiny_native_vision_model, tmp_path / f"{each}x", f"{each}visual.")
        for each in prefixes
    ]
    first, *others = (reply_to(Driver(cpu_kernels(2), folder), *prompt, 1) for folder in folders)
    assert others == [first, first]


def test_a_checkpoint_without_its_towers_weights_reads_text(tiny_native_vision_model, tmp_path, caplog):
    folder = with_tower_renamed(tiny_native_vision_model, tmp_path / "model", None)
    assert describe_model(ModelSettings(str(tiny_native_vision_model))).spec.vision
    with caplog.at_level(logging.WARNING):
        assert describe_model(ModelSettings(str(folder))).spec.vision is None and "only text" in caplog.text
    assert fetch_shape(ModelSettings(str(folder))).vision is None
    with pytest.raises(OperatorError, match=r"visual.*--max-image-tokens 0"):
        Driver(cpu_kernels(2), folder)


def test_the_plan_counts_the_tower_and_the_largest_picture(tiny_native_vision_model):
    specs = (
        fetch_shape(ModelSettings(str(tiny_native_vision_model), max_image_tokens=each))
        for each in (0, 100, 200)
    )
    text, small, large = (footprint_of(spec, Settings(), 0) for spec in specs)
    stored = load_file(tiny_native_vision_model / "model.safetensors")
    matrices = sum(each.nbytes for name, each in stored.items() if "visual." in name and each.dim() > 1)
    assert small.weights - text.weights == large.weights - text.weights == matrices
    assert large.buffers - small.buffers == small.buffers - text.buffers > 0


@pytest.mark.parametrize(
    "stated", [{"language_model_only": True}, {"image_token_id": 300}, {"vision_config": None}]
)
def test_a_config_may_rule_out_images(tiny_native_vision_model, tmp_path, stated):
    config = json.loads((tiny_native_vision_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | stated))
    assert read_model_spec(tmp_path).vision is None
