"""A screenshot that a tool returns reaches the template as an image, inside its own call's result."""

import pytest

from tests.actors.chat import tagged
from tests.actors.chat.histories import Call, Turn, bodies
from tests.actors.gateway.conversations import prepare, prompt_text
from tests.actors.preparer.test_native_images import preparer_of
from tests.support.pictures import data_url, noise
from tf_actor.workers.selftest.checkpoints.vision import write_native_processor

PAD = "<|image_pad|>"
PICTURES = {"six": data_url(noise(24, 16)), "four": data_url(noise(16, 16))}
HISTORY = [
    Turn("user", ["Look."]),
    Turn(
        "assistant",
        [],
        calls=[Call("a", "look", "x", ["Left", "six", "Right"]), Call("b", "look", "y", ["four"])],
    ),
]
IMAGE_PARTS = {
    "chat": lambda url: {"type": "image_url", "image_url": {"url": url}},
    "messages": lambda url: {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
    "responses": lambda url: {"type": "input_image", "image_url": url},
}


class Reversing:
    """It makes the results arrive last first."""

    def sample(self, calls, count):
        return calls[::-1]


def with_pictures(value, part):
    if isinstance(value, list):
        return [with_pictures(each, part) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("text") in PICTURES:
        return part(PICTURES[value["text"]])
    return {key: with_pictures(each, part) for key, each in value.items()}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    write_native_processor(folder := tmp_path_factory.mktemp("native"))
    (folder / "chat_template.jinja").write_text(tagged.QWEN_TEMPLATE)
    return preparer_of(folder)


@pytest.mark.parametrize("dialect", IMAGE_PARTS)
def test_an_image_stands_where_its_result_has_it(seer, dialect):
    body = with_pictures(bodies(HISTORY, Reversing())[dialect], IMAGE_PARTS[dialect])
    assert f"<s>tool Left{PAD * 6}Right</s><s>tool {PAD * 4}</s>" in prompt_text(seer, dialect, body)
    assert [tile.length for tile in prepare(seer, dialect, body).generation.tiles] == [6, 4]
