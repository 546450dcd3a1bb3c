"""A model that sees matches transformers, and no cut of an encoding or a prompt changes a bit."""

import json
import shutil
from itertools import pairwise

import pytest
import torch

from tests.support.driver import Driver
from tests.support.pictures import (
    noise,
    question,
    real_vision_checkpoint,
    red_circle,
    reference_inputs,
    reference_question,
    served_model,
)
from tests.support.references import assert_agrees
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.messages.to_preparer import Order
from tf_actor.protocol.messages.to_worker import Encode, Rows
from tf_actor.protocol.pages import unpack_tokens
from tf_actor.workers.selftest.checkpoints.vision import TINY_TILE_SIZE

REAL_TOLERANCES = {torch.float32: 0.02, torch.bfloat16: 0.4}


def with_longest_edge(source, folder, edge):
    """The checkpoint, set to make a single tile of each picture."""
    for path in source.iterdir():
        if path.name != "preprocessor_config.json":
            (folder / path.name).symlink_to(path)
    processing = json.loads((source / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(
        json.dumps(processing | {"size": {"longest_edge": edge}})
    )
    return folder


def prepared(folder, *parts):
    body = json.dumps({"messages": question(*parts)}).encode()
    generation = Preparer(served_model(folder)).prepare(Order("id", "chat"), body).generation
    return unpack_tokens(generation.tokens).tolist(), generation.tiles


def encode(driver, slot, tiles, cuts=(), between=lambda: None):
    vision = driver.load.spec.vision
    for tile in tiles:
        steps = vision.steps_for(tile.length)
        for first, end in pairwise([0, *(cut for cut in cuts if cut < steps), steps]):
            driver.runner.run(Encode.of(0, slot, tile, vision, range(first, end)))
            between()


def reply_to(driver, tokens, tiles, count):
    driver.open(0, tokens)
    encode(driver, 0, tiles)
    return [driver.prefill(0, len(tokens)), *driver.decode(0, len(tokens), count - 1)]


@torch.no_grad()
def reference_logprobs(folder, parts, reply):
    """At each token of the reply, in float32."""
    from transformers import Idefics3ForConditionalGeneration

    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    inputs = reference_inputs(folder, *reference_question(*parts))
    drawn = torch.tensor([[sampled.token for sampled in reply[:-1]]], dtype=torch.int64)
    tokens = torch.cat([inputs["input_ids"], drawn], dim=1)
    return model(tokens, pixel_values=inputs["pixel_values"]).logits[0, -len(reply) :].log_softmax(-1)


def largest_difference(expected, reply):
    pairs = zip(expected, reply, strict=True)
    return max(abs(row[token].item() - value) for row, drawn in pairs for token, value in drawn.alternatives)


def assert_sees_as_transformers(kernels, folder, parts, reply):
    inputs = reference_inputs(folder, *reference_question(*parts))
    prompt, dtype = inputs["input_ids"][0].tolist(), kernels.activation_dtype
    assert_agrees(folder, prompt, reply, dtype, pixel_values=inputs["pixel_values"])


@pytest.fixture(scope="module")
def one_tile_model(tiny_vision_model, tmp_path_factory):
    return with_longest_edge(tiny_vision_model, tmp_path_factory.mktemp("one-tile"), TINY_TILE_SIZE)


def test_a_picture_gives_the_logprobs_of_transformers_however_it_is_cut(kernels, one_tile_model):
    parts = noise(50, 40), "?"
    tokens, tiles = prepared(one_tile_model, *parts)
    driver = Driver(kernels, one_tile_model, context=64, slots=2, max_rows=64)
    reply = reply_to(driver, tokens, tiles, 1)
    assert_sees_as_transformers(kernels, one_tile_model, parts, reply)

    driver.open(0, [5, 6, 7])
    driver.open(1, tokens)
    encode(driver, 1, tiles, cuts=[3, 17, 25, 28])
    cut = tiles[0].position + 5
    driver.run([Rows(1, 0, cut, False)])
    assert driver.run([Rows(0, 0, 3, True), Rows(1, cut, len(tokens) - cut, True)])[1] == reply[0]


@pytest.mark.cases_without_gpu(0)
def test_other_work_may_come_between_any_two_steps(kernels, tiny_vision_model):
    parts = "Compare", noise(90, 20), "with", noise(20, 90, seed=1)
    tokens, tiles = prepared(tiny_vision_model, *parts)
    driver = Driver(kernels, tiny_vision_model)
    reply = reply_to(driver, tokens, tiles, 4)
    assert_sees_as_transformers(kernels, tiny_vision_model, parts, reply)

    driver.open(1, [5, 6, 7])
    driver.open(2, tokens)
    encode(
        driver,
        2,
        tiles,
        range(1, driver.load.spec.vision.steps_for(16)),
        between=lambda: driver.prefill(1, 3),
    )
    assert [driver.prefill(2, len(tokens), chunk=7), *driver.decode(2, len(tokens), 3)] == reply
    assert (
        driver.generate(tokens, 1, slot=0) == driver.generate(tokens, 1, slot=3) != reply[:1]
    )  # tiles are forgotten


@pytest.mark.cases_without_gpu(0)
def test_smolvlm_describes_a_picture_as_transformers_does(kernels, tmp_path):
    from transformers import AutoTokenizer

    folder = with_longest_edge(real_vision_checkpoint(), tmp_path, 512)
    parts = red_circle(), "What is in the picture?"
    driver = Driver(kernels, folder, context=128, slots=1, max_rows=128)
    reply = reply_to(driver, *prepared(folder, *parts), 12)
    expected = reference_logprobs(folder, parts, reply)
    text = AutoTokenizer.from_pretrained(folder).decode([sampled.token for sampled in reply])
    print(f"{text!r}: logprobs differ by at most {largest_difference(expected, reply):.4f}")
    assert expected.argmax(-1).tolist() == [sampled.token for sampled in reply]
    assert (
        largest_difference(expected, reply) < REAL_TOLERANCES[kernels.activation_dtype]
        and "red" in text.lower()
    )
    assert driver.load.spec.unknown_keys == ()


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("vision_config", "hidden_act", "relu"),
        ("text_config", "use_resampler", True),
        (None, "scale_factor", 3),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tiny_vision_model, tmp_path, section, key, value):
    path = shutil.copy(tiny_vision_model / "config.json", tmp_path / "config.json")
    config = json.loads(path.read_text())
    config.get(section, config)[key] = value
    path.write_text(json.dumps(config))
    with pytest.raises(OperatorError, match=key):
        read_model_spec(tmp_path)
