"""The sampling defaults in generation_config.json, as it is really saved."""

import json

import pytest
from transformers import GenerationConfig

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.generation_config import read_sampling_defaults

QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "generation_config.json").write_bytes(content)
        return read_sampling_defaults(tmp_path)

    return read


@pytest.mark.parametrize(
    "sampling", [{}, QWEN, {"temperature": 0.7, "top_k": 1}, {"min_p": 0.05, "top_k": 0}]
)
def test_as_transformers_saves_it(tmp_path, sampling):
    GenerationConfig(do_sample=True, eos_token_id=[1, 2], max_length=20, **sampling).save_pretrained(tmp_path)
    defaults = read_sampling_defaults(tmp_path)
    assert defaults == sampling and isinstance(defaults.get("top_k", 0), int)


def test_no_file_gives_no_defaults(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}


@pytest.mark.parametrize(
    ("saved", "defaults"),
    [
        ({"_from_model_config": True, "bos_token_id": 1, "transformers_version": "4.42.3"}, {}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"temperature": 0.15}, {"temperature": 0.15}),
        ({"do_sample": None, "temperature": None, "top_k": None, "top_p": 1}, {"top_p": 1}),
        ({"do_sample": "true", "temperature": "0.6", "top_k": 20.0}, {"temperature": 0.6, "top_k": 20}),
        ({"top_k": -1, "presence_penalty": 1.5}, {"top_k": -1, "presence_penalty": 1.5}),
    ],
)
def test_as_publishers_and_people_write_it(read, saved, defaults):
    assert read(json.dumps(saved).encode()) == defaults


def test_as_notepad_saves_it(read):
    assert read(json.dumps(QWEN, indent=2).replace("\n", "\r\n").encode("utf-8-sig")) == QWEN


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b'{"top_p": 95}', "top_p"),
        (b'{"temperature": "warm"}', "temperature"),
        (b'{"top_k": 20,}', "trailing comma"),
        (b"", "truncated"),
        ("{}".encode("utf-16"), "utf-8"),
    ],
)
def test_a_fault_is_named_with_the_way_around_it(read, content, named):
    with pytest.raises(OperatorError, match=rf"generation_config\.json: .*{named}.*--generation-config none"):
        read(content)
