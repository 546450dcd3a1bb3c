import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama
from tf_actor.workers.selftest.scripts import load_message


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"), max_shard_size="300KB")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def shards(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.fixture
def refusal(kernels, folder):
    def load():
        with pytest.raises(OperatorError) as caught:
            Runner(kernels, load_message(folder))
        return str(caught.value)

    return load


def test_progress_counts_every_tensor(kernels, folder):
    reports = []
    Runner(kernels, load_message(folder), lambda done, total: reports.append((done, total)))
    assert reports == [(done, 39) for done in range(1, 40)]


def test_no_weights(folder, refusal):
    for shard in folder.glob("model*"):
        shard.unlink()
    assert "holds no model*.safetensors" in refusal()


def test_missing_shard(shards, refusal):
    shards[1].unlink()
    assert f"lacks {shards[1].name}" in refusal()


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_truncated_file(shards, refusal, kept_bytes):
    shards[1].write_bytes(shards[1].read_bytes()[:kept_bytes])
    assert f"{shards[1]} is damaged or incomplete" in refusal()


def test_dangling_link(shards, refusal):
    shards[1].unlink()
    shards[1].symlink_to("a blob that was deleted")
    assert f"lacks {shards[1].name}" in refusal()


def test_config_of_another_model(folder, refusal):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 208}))
    assert "gate_proj.weight has shape (200, 96), but config.json implies (208, 96)" in refusal()


def test_quantised_tensors(shards, refusal):
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(shards[0]).items()}, shards[0])
    assert "is stored as torch.int8" in refusal()
