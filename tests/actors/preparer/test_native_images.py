"""A picture at its own resolution becomes the tokens and pixels that transformers makes of it, within a limit."""

import json
import random

import pytest
import torch

from tests.support.pictures import data_url, noise, question, spec_with_tower
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.vision.processing import read_native_processing
from tf_actor.protocol.messages.to_preparer import Order, ServedModel
from tf_actor.protocol.pages import unpack_tokens
from tf_actor.protocol.settings import ModelSettings
from tf_actor.workers.selftest.checkpoints.vision import TINY_IMAGE_TOKEN, write_native_processor

SPEC = spec_with_tower()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_native_processor(made := tmp_path_factory.mktemp("native"))
    return made


def preparer_of(folder, **settings):
    vision = SPEC.as_served(ModelSettings(**settings)).vision
    return Preparer(ServedModel("seer", "seer", str(folder), 2048, SPEC.vocab_size, vision))


@pytest.fixture(scope="module")
def seer(folder):
    return preparer_of(folder)


def prepare(preparer, messages):
    return preparer.prepare(Order("id", "chat"), json.dumps({"messages": messages}).encode())


def tiles_of(preparer, *pictures):
    return prepare(preparer, question(*pictures)).generation.tiles


@pytest.mark.parametrize("limit", [2048, 50])
def test_sizes_and_pixels_are_those_of_transformers(folder, limit):
    from transformers import Qwen2VLImageProcessorPil

    theirs = Qwen2VLImageProcessorPil.from_pretrained(folder, max_pixels=min(limit, 120) * 64)
    ours, rng = preparer_of(folder, max_image_tokens=limit), random.Random(0)
    sizes = [(1, 1), (12, 20), (20, 28), (3, 100), (96, 80), (640, 480)]
    for size in sizes + [(rng.randint(5, 200), rng.randint(5, 200)) for _ in range(40)]:
        (tile,), expected = tiles_of(ours, noise(*size)), theirs(noise(*size), return_tensors="pt")
        assert [[1, tile.length // tile.columns * 2, tile.columns * 2]] == expected["image_grid_thw"].tolist()
        pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8).view(-1, 16, 3) / 255
        frame = ((pixels - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.3, 0.6, 0.5])).transpose(1, 2)
        torch.testing.assert_close(torch.stack([frame, frame], dim=2).flatten(1), expected["pixel_values"])


@pytest.mark.parametrize("limit", [1, 3, 4, 5, 50])
def test_no_shape_passes_the_limit(folder, limit):
    ours = preparer_of(folder, max_image_tokens=limit)
    for size in (1, 1), (3, 4), (1, 5000), (9000, 2), (57, 61), (300, 10):
        (tile,) = tiles_of(ours, noise(*size))
        assert 1 <= tile.length <= limit and len(tile.pixels) == tile.length * 64 * 3


def test_images_in_a_question_and_in_a_result_stand_between_their_markers(seer, folder):
    from transformers import AutoTokenizer

    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    shot = {"type": "image_url", "image_url": {"url": data_url(noise(8, 40))}}
    messages = [
        *question("Is <|image_pad|> in", noise(24, 16), noise(16, 16), "?"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [shot]},
    ]
    generation = prepare(seer, messages).generation
    tokens, tiles = unpack_tokens(generation.tokens).tolist(), generation.tiles
    assert [(tile.length, tile.columns) for tile in tiles] == [(6, 3), (4, 2), (5, 1)]
    covered = [at for tile in tiles for at in range(tile.position, tile.end)]
    assert covered == [at for at, token in enumerate(tokens) if token == TINY_IMAGE_TOKEN]
    first, second = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (6, 4))
    assert f"Is <|image_pad|> in{first}{second}?" in AutoTokenizer.from_pretrained(folder).decode(tokens)


def test_pages_depend_on_a_pictures_pixels_and_on_its_shape(seer):
    from PIL import Image

    pictures = [
        Image.new("RGB", size, colour)
        for size, colour in [((32, 64), "red"), ((64, 32), "red"), ((32, 64), "tan")]
    ]
    tall, wide, other, again = (prepare(seer, question(each)).generation for each in [*pictures, pictures[0]])
    assert tall.tokens == wide.tokens == other.tokens and tall.tiles[0].pixels == wide.tiles[0].pixels
    assert len({tall.page_keys, wide.page_keys, other.page_keys}) == 3 and again.page_keys == tall.page_keys


def test_small_pictures_share_a_slots_room(folder):
    sizes = (32, 32), (32, 32), (32, 16), (16, 16), (48, 48)
    tiles = tiles_of(preparer_of(folder, max_image_tokens=40), *(noise(*size) for size in sizes))
    assert [(tile.length, tile.place) for tile in tiles] == [(16, 0), (16, 16), (8, 32), (4, 0), (36, 4)]


def test_a_new_video_is_refused_by_name_and_an_old_one_is_a_note(seer):
    turn = {
        "role": "user",
        "content": [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}],
    }
    refusal = prepare(seer, [turn])
    assert (refusal.status, refusal.param) == (400, "messages[0].content[0]") and "video" in refusal.message
    assert (
        prepare(seer, [turn, {"role": "assistant", "content": "No."}, *question("Why?")]).generation.tiles
        == ()
    )


def test_without_image_tokens_the_model_reads_only_text(folder):
    refusal = prepare(preparer_of(folder, max_image_tokens=0), question(noise(8, 8)))
    assert refusal.status == 400 and "reads only text" in refusal.message


def test_a_checkpoint_without_a_processor_gets_the_published_one(tmp_path):
    processing = read_native_processing(tmp_path, spec_with_tower(patch_size=16).vision)
    assert (processing.size.shortest_edge, processing.size.longest_edge) == (65_536, 16_777_216)
    assert processing.image_mean == processing.image_std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    "stated", [{"patch_size": 14}, {"merge_size": 1}, {"do_resize": False}, {"max_pixels": 0}]
)
def test_a_processor_that_cannot_be_honoured_is_named(tmp_path, stated):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated), "utf-8-sig")
    with pytest.raises(OperatorError, match=next(iter(stated))):
        read_native_processing(tmp_path, SPEC.vision)


@pytest.mark.parametrize(
    "stated",
    [
        {"hidden_act": "silu"},
        {"in_channels": 1},
        {"out_hidden_size": 7},
        {"num_position_embeddings": 24},
        {"depth": 0},
    ],
)
def test_a_tower_that_cannot_be_honoured_is_named(stated):
    with pytest.raises(ValueError, match=f"vision_config.*{next(iter(stated))}"):
        spec_with_tower(**stated)
