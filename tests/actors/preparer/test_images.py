"""Images become the tokens and pixels that transformers makes of them, in every dialect and within limits."""

import base64
import io
import json
from urllib.parse import quote_from_bytes

import pytest
import torch
from PIL import Image, ImageOps

from tests.support.pictures import (
    data_url,
    file_of,
    noise,
    question,
    reference_inputs,
    reference_question,
    served_model,
)
from tf_actor.actors.chat.images import IMAGE_NOTE
from tf_actor.actors.gateway.channels import Switchboard
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.messages.from_preparer import Deferred
from tf_actor.protocol.messages.to_preparer import Order
from tf_actor.protocol.pages import KEY_BYTES, PAGE_TOKENS, unpack_tokens
from tf_actor.workers.selftest.checkpoints.vision import TINY_TILE_SIZE

IMAGE_TOKEN = 297
PICTURE = noise(60, 40)
PATH = "messages[0].content[0]"


@pytest.fixture(scope="module")
def seer(tiny_vision_model):
    return Preparer(served_model(tiny_vision_model))


def prepare(preparer, dialect="chat", defers=False, **body):
    return preparer.prepare(Order("id", dialect, defers_grammar=defers), json.dumps(body).encode())


def sideways_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(noise(90, 31), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file_of(noise(200, 200)), id="square"),
        pytest.param(file_of(noise(7, 301), "WEBP"), id="thin"),
        pytest.param(file_of(noise(1, 1)), id="dot"),
        pytest.param(file_of(noise(93, 61, mode="RGBA")), id="transparent"),
        pytest.param(file_of(noise(50, 75, mode="L"), "GIF"), id="grey"),
        pytest.param(sideways_jpeg(), id="sideways"),
    ],
)
def test_tokens_and_pixels_are_those_of_transformers(seer, tiny_vision_model, file):
    generation = prepare(seer, messages=question("Compare", file, "\nwith", PICTURE)).generation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    expected = reference_inputs(tiny_vision_model, *reference_question("Compare", upright, "\nwith", PICTURE))

    tokens = unpack_tokens(generation.tokens).tolist()
    assert tokens == expected["input_ids"][0].tolist()
    covered = [at for tile in generation.tiles for at in range(tile.position, tile.end)]
    assert covered == [at for at, token in enumerate(tokens) if token == IMAGE_TOKEN]
    pixels = torch.frombuffer(bytearray().join(tile.pixels for tile in generation.tiles), dtype=torch.uint8)
    pixels = pixels.view(-1, TINY_TILE_SIZE, TINY_TILE_SIZE, 3) / 255
    normalised = (pixels - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.3, 0.6, 0.5])
    torch.testing.assert_close(normalised.permute(0, 3, 1, 2), expected["pixel_values"][0])


def test_every_dialect_gives_the_same_prompt_with_images_in_messages_and_results(seer):
    first, second = data_url(PICTURE), data_url(noise(30, 80, seed=1))

    def block(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source}

    def part(url):
        return {"type": "image_url", "image_url": {"url": url}}

    def item(url):
        return {"type": "input_image", "image_url": url}

    call = {"name": "look", "arguments": "{}"}
    chat = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": [part(first)]},
        {"role": "user", "content": [part(second)]},
    ]
    messages = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {
            "role": "user",
            "content": [
                block(second),
                {"type": "tool_result", "tool_use_id": "1", "content": [block(first)]},
            ],
        },
    ]
    items = [
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": [item(first)]},
        {"role": "user", "content": [item(second)]},
    ]
    expected = prepare(seer, messages=chat, seed=0).generation
    assert len(expected.tiles) == (3 * 2 + 1) + (2 * 3 + 1)
    assert prepare(seer, "messages", messages=messages, seed=0).generation == expected
    assert prepare(seer, "responses", input=items, seed=0).generation == expected
    assert json.loads(prepare(seer, "tokenize", messages=chat).body)["count"] == expected.prompt_length
    assert json.loads(prepare(seer, "count_tokens", messages=messages).body) == {
        "input_tokens": expected.prompt_length
    }


def test_text_cannot_pose_as_an_image(seer):
    alone = prepare(seer, messages=question(PICTURE)).generation
    generation = prepare(seer, messages=question("<image>\ud800", PICTURE)).generation
    assert unpack_tokens(generation.tokens).count(IMAGE_TOKEN) == 16 * len(alone.tiles)
    assert [tile.pixels for tile in generation.tiles] == [tile.pixels for tile in alone.tiles]


def test_page_keys_cover_an_images_content_from_its_position_on(seer):
    def keys(file):
        generation = prepare(seer, messages=question("x" * 100, file)).generation
        packed = generation.page_keys[KEY_BYTES:]
        return [packed[at : at + KEY_BYTES] for at in range(0, len(packed), KEY_BYTES)], generation.tiles

    (ours, tiles), (others, _) = keys(PICTURE), keys(noise(60, 40, seed=1))
    shared = tiles[0].position // PAGE_TOKENS
    assert [a == b for a, b in zip(ours, others, strict=True)] == [True] * shared + [False] * (
        len(ours) - shared
    )
    assert keys(file_of(PICTURE, "WEBP", lossless=True))[0] == ours


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,raw", "not a whole"),
        (data_url(b""), "must hold an image"),
        (data_url(file_of(PICTURE)[:3000]), "not a whole"),
        (data_url(file_of(PICTURE, "PPM")), "not a whole"),
        (data_url(Image.new("1", (8000, 8000))), "over 52000000 pixels"),
        (
            data_url(file_of(Image.new("P", (1, 1)), "GIF").replace(b"\1\0\1\0", b"\xff" * 4, 1)),
            "over 52000000 pixels",
        ),
    ],
    ids=range(8),
)
def test_a_bad_image_is_named(seer, url, problem):
    answer = prepare(seer, messages=[{"role": "user", "content": [{"type": "image_url", "image_url": url}]}])
    assert (answer.status, answer.param) == (400, PATH) and problem in answer.message


def test_limits_on_count_bytes_and_context(seer, monkeypatch):
    assert prepare(seer, messages=question(*[PICTURE] * 17)).param == PATH
    damaged = file_of(PICTURE)[:3000]  # so it cannot have been decoded
    assert prepare(seer, messages=question(*[damaged] * 16)).code == "context_length_exceeded"
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 999)
    assert "over 999 bytes" in prepare(seer, messages=question(PICTURE)).message


def asking(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": url} for url in urls]}]


def test_a_data_url_may_be_written_in_any_usual_way(seer):
    file = file_of(PICTURE)
    text = base64.b64encode(file).decode()
    urls = [
        f"data:image/png;base64,{text}",
        f" DATA:image/jpeg;name=a.png; BASE64,{text}",
        f"data:;base64,{text}",
    ]
    urls += [text, f"data:image/png,{quote_from_bytes(file)}"]
    assert len({prepare(seer, messages=asking(url)).generation.tiles for url in urls}) == 1


@pytest.mark.parametrize(
    "url", [data_url(file_of(PICTURE)[:3000]), "data:;base64,@", "http://127.0.0.1:9/a.png"], ids=range(3)
)
def test_an_old_image_that_cannot_be_shown_becomes_a_note(seer, preparer, url):
    later = [{"role": "assistant", "content": "Hm"}, {"role": "user", "content": "So?"}]
    for model in seer, preparer:
        expected = prepare(model, messages=[{"role": "user", "content": IMAGE_NOTE}, *later], seed=0)
        assert prepare(model, messages=asking(url) + later, seed=0) == expected


def test_a_long_history_keeps_its_newest_images(seer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGES", 1)
    old, new = (asking(data_url(noise(9, side))) for side in (9, 20))
    expected = prepare(seer, messages=[{"role": "user", "content": IMAGE_NOTE}, *new], seed=0)
    assert prepare(seer, messages=old + new, seed=0) == expected and expected.generation.tiles


def test_a_text_model_refuses_an_image(preparer):
    source = {"type": "base64", "data": base64.b64encode(file_of(PICTURE)).decode()}
    turns = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    for answer in (
        prepare(preparer, messages=question(PICTURE)),
        prepare(preparer, "messages", messages=turns),
    ):
        assert (answer.status, answer.message) == (
            400,
            f"`{PATH}` is an image, and this model reads only text.",
        )


def test_a_small_file_is_still_decoded_in_the_slow_lane(seer):
    assert prepare(seer, defers=True, messages=question(PICTURE)) == Deferred()
    assert prepare(seer, defers=True, messages=question("Hello")).generation.tiles == ()


def test_open_requests_hold_a_bounded_number_of_pixels(seer, monkeypatch):
    generation = prepare(seer, messages=question(PICTURE)).generation
    monkeypatch.setattr(limits, "MAX_HELD_TILE_BYTES", sum(len(tile.pixels) for tile in generation.tiles))
    switchboard = Switchboard(coordinator=None)
    for _ in range(2):  # the room comes back
        with switchboard.submit(generation, print):
            with pytest.raises(ApiError) as refusal, switchboard.submit(generation, print):
                pass
            assert refusal.value.status == 429
