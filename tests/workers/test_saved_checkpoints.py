"""Checkpoints as trainers, merge tools and quantisers leave them."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

from tests.support.driver import Driver
from tests.support.references import assert_agrees, assert_within
from tests.workers.conftest import cpu_kernels
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.families.shards import INDEX, ONLY_SHARD, has_own_head
from tf_actor.protocol.system.identity import checkpoint_fingerprint
from tf_actor.workers.checkpoint_files import TensorFiles
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V4, SHORT_V41, V4, write_deepseek
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.formats import FORMATS
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama, write_tokenizer
from tf_actor.workers.selftest.checkpoints.vision import write_tiny_idefics3
from tf_actor.workers.selftest.reference import UNROUNDED_BOUND

PROMPT = [3 + at * at % 250 for at in range(60)]
PACK, TABLES = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def reply(folder, **options):
    return Driver(cpu_kernels(2), folder, slots=1, max_rows=64, context=128, **options).generate(PROMPT, 3)


def rewrite(path, change):
    save_file({name: each.clone() for name, each in change(load_file(path)).items()}, path, {"format": "pt"})


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def write_index(folder, *shards):
    weight_map = {name: shard for shard in shards for name in load_file(folder / shard)}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(original):
    return reply(original)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def warnings(caplog):
    return lambda: [each.getMessage() for each in caplog.records if each.name.startswith("tf_actor")]


def test_shards_of_an_earlier_save_are_not_read(tmp_path, expected, warnings):
    folder = write_tiny_llama(tmp_path / "new", max_shard_size="300KB")
    fingerprint = checkpoint_fingerprint(folder)
    shutil.copy(write_tiny_llama(tmp_path / "old", seed=1) / ONLY_SHARD, folder / TABLES)
    (folder / "model-00009-of-00009.safetensors").write_bytes(b"cut short")
    assert (reply(folder), checkpoint_fingerprint(folder), warnings()) == (expected, fingerprint, [])


def test_the_index_chooses_between_two_of_its_own_shards(folder, tmp_path, expected):
    (folder / ONLY_SHARD).rename(folder / "weights-a.safetensors")
    stale = {"model.norm.weight": torch.zeros(96), "model.rotary_emb.inv_freq": torch.zeros(8)}
    save_file(stale, folder / "weights-b.safetensors")
    write_index(folder, "weights-b.safetensors", "weights-a.safetensors")
    assert reply(folder) == expected


def test_one_file_saved_over_shards_is_read(tmp_path, expected):
    write_tiny_llama(tmp_path, seed=1, max_shard_size="300KB")
    index = (tmp_path / INDEX).read_bytes()
    (write_tiny_llama(tmp_path) / INDEX).write_bytes(index)
    assert reply(tmp_path) == expected


def test_two_whole_saves_in_one_folder_are_refused(folder):
    write_tiny_llama(folder, seed=1, max_shard_size="300KB")
    with pytest.raises(OperatorError, match="holds two sets of weights"):
        reply(folder)
    (folder / INDEX).unlink()
    (folder / ONLY_SHARD).rename(folder / "model-old.safetensors")
    with pytest.raises(OperatorError, match="no index chooses between them"):
        reply(folder)


WRITERS = {
    "llama": write_tiny_llama,
    "qwen3_moe": lambda folder: write_family(folder, "qwen3_moe", num_hidden_layers=1),
    "gpt_oss": lambda folder: write_family(folder, "gpt_oss", num_hidden_layers=2),
    "idefics3": write_tiny_idefics3,
    "deepseek_v4": lambda folder: write_deepseek(folder, SHORT_V4, "native"),
    "deepseek_v41 in exl3": lambda folder: write_deepseek(folder, SHORT_V41, "exl3"),
}


@pytest.mark.parametrize("family", WRITERS)
def test_a_trained_head_is_used_though_the_config_ties_it(tmp_path, family, warnings):
    untied = reply(WRITERS[family](tmp_path))
    assert read_model_spec(configure(tmp_path, tie_word_embeddings=True)).tied_embeddings
    assert (reply(tmp_path), warnings()) == (untied, [])


def test_transformers_uses_that_head_too(folder):
    configure(folder, tie_word_embeddings=True)
    assert has_own_head(folder)
    assert_agrees(folder, PROMPT, reply(folder), torch.float32)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path, warnings):
    tied, path = reply(write_tiny_llama(tmp_path, tie_word_embeddings=True)), tmp_path / ONLY_SHARD
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    rewrite(path, lambda stored: stored | {"lm_head.weight": stored["model.embed_tokens.weight"]})
    assert reply(tmp_path) == tied and not has_own_head(tmp_path)
    save_model(model, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert "model.embed_tokens.weight" not in load_file(path)
    assert (reply(tmp_path), warnings()) == (tied, [])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "base_model.model."),
        ("", "_orig_mod."),
        ("", "module."),
        ("mlp.", "_checkpoint_wrapped_module.mlp."),
    ],
)
def test_a_trainers_wrappers_may_be_left_in_names(folder, expected, old, new):
    rewrite(folder / ONLY_SHARD, lambda stored: {key.replace(old, new, 1): stored[key] for key in stored})
    assert reply(folder) == expected


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "shape": "tiny"}])
def test_a_shards_metadata_may_be_anything_that_safetensors_reads(folder, expected, metadata):
    data = (folder / ONLY_SHARD).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:start]) | {"__metadata__": metadata}).encode()
    header += b" " * (-len(header) % 8)
    (folder / ONLY_SHARD).write_bytes(len(header).to_bytes(8, "little") + header + data[start:])
    assert reply(folder) == expected


def test_an_adapter_that_is_not_merged_is_refused(folder):
    adapter = {"model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.ones(4, 96)}
    rewrite(folder / ONLY_SHARD, lambda stored: stored | adapter)
    with pytest.raises(OperatorError, match=r"not merged \(model.layers.0.self_attn.q_proj.lora_A"):
        reply(folder)


def test_tensors_that_are_not_used_are_a_warning(folder, expected, warnings):
    names = "v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    rewrite(folder / ONLY_SHARD, lambda stored: stored | dict.fromkeys(names, torch.ones(8)))
    assert reply(folder) == expected
    [warning] = warnings()
    assert warning.endswith("does not use 1 of the checkpoint's tensors: 'v_head.summary.weight'.")


def test_the_scales_of_activations_are_no_warning(tmp_path, warnings):
    folder = FORMATS["fp8 by channel"].write(tmp_path / "a", tmp_path / "b")
    plain, scale = reply(folder), {"model.layers.0.mlp.up_proj.input_scale": torch.ones(1)}
    rewrite(folder / ONLY_SHARD, lambda stored: stored | scale)
    assert (reply(folder), warnings()) == (plain, [])


def test_experts_may_be_stored_as_transformers_holds_them(tmp_path, warnings):
    apart, fused = write_family(tmp_path / "apart", "qwen3_moe"), tmp_path / "fused"
    AutoModelForCausalLM.from_pretrained(apart).save_pretrained(fused, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / ONLY_SHARD)
    assert (reply(fused), warnings()) == (reply(apart), [])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4 with experts"])
def test_int4_leaves_odd_widths_in_int8(tmp_path, family):
    """With heads of even widths, attention's output matrix would be the one in int4, so it is made zero."""
    widths = {"hidden_size": 97, "intermediate_size": 33, "moe_intermediate_size": 9}
    folder = write_family(tmp_path, family, num_hidden_layers=2, shared_expert_intermediate_size=11, **widths)
    outputs = "o_proj.weight", "out_proj.weight"
    rewrite(
        folder / ONLY_SHARD,
        lambda stored: {name: each * (not name.endswith(outputs)) for name, each in stored.items()},
    )
    assert reply(folder, quantization="int4") == reply(folder, quantization="int8")


def test_streaming_reads_each_stack_of_experts_once(tmp_path, monkeypatch):
    folder, kernels, reads = write_family(tmp_path, "gemma4 with experts"), cpu_kernels(2), []
    mapped, read = reply(folder), TensorFiles.read
    monkeypatch.setattr(kernels, "is_unified", True)
    monkeypatch.setattr(TensorFiles, "read", lambda files, name: reads.append(name) or read(files, name))
    assert reply(folder) == mapped
    assert sum(name.endswith("layers.1.experts.gate_up_proj") for name in reads) == 1


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model", "model"])
def test_a_nested_decoder_has_three_names_and_its_tower_goes_unread_in_silence(tmp_path, warnings, root):
    folder = write_family(tmp_path, "gemma4", num_hidden_layers=2, head_dim=16, global_head_dim=32)
    expected = reply(folder)
    assert any("vision_tower" in name for name in load_file(folder / ONLY_SHARD))
    rewrite(
        folder / ONLY_SHARD,
        lambda stored: {name.replace("model.language_model", root): each for name, each in stored.items()},
    )
    assert (reply(folder), warnings()) == (expected, [])


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("llama3", {"original_max_position_embeddings": 512}),
    ],
)
def test_keys_that_transformers_heeds_beyond_a_familys_own(tmp_path, family, added):
    folder = configure(write_family(tmp_path, family), **added)
    assert_agrees(folder, PROMPT, reply(folder), torch.float32)


@pytest.mark.parametrize("original_format", [True, False])
def test_deepseek_v4_loads_as_transformers_saves_it(tmp_path, original_format, warnings):
    published, saved = write_deepseek(tmp_path / "published", V4), tmp_path / "saved"
    model = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    model.save_pretrained(saved, save_original_format=original_format, max_shard_size="8MB")
    write_tokenizer(saved, V4["vocab_size"])
    # Its config names a draft layer, whether or not there is one.
    assert replace(read_model_spec(saved), drafting=None) == read_model_spec(published)
    ours = reply(saved)
    assert (ours, warnings()) == (reply(published), [])
    assert_within(saved, PROMPT, ours, UNROUNDED_BOUND)


def release(folder, seed):
    """As DeepSeek publishes it: Engram's small tensors lie beside the tables."""
    write_deepseek(folder, SHORT_V41, "native", seed)
    beside = {name: each for name, each in load_file(folder / PACK).items() if ".engram." in name}
    rewrite(folder / TABLES, lambda stored: stored | beside)
    (folder / PACK).unlink()
    return folder


@pytest.mark.parametrize("place", ["apart", "among the pack's", "beside the pack's index"])
def test_engram_tables_of_another_release_are_refused(tmp_path, place, warnings):
    pack = write_deepseek(tmp_path / "pack", SHORT_V41, "exl3")
    marks = ("q_weight", "k_weight")
    rewrite(
        pack / PACK,
        lambda stored: {key: each.float() if key.endswith(marks) else each for key, each in stored.items()},
    )
    whole = reply(pack)
    (pack / TABLES).unlink()
    if place == "beside the pack's index":
        write_index(pack, PACK)

    def reply_with(tables):
        if place == "apart":
            return reply(pack, tables_folder=str(tables))
        shutil.copy(tables / TABLES, pack)
        return reply(pack)

    assert (reply_with(release(tmp_path / "same", 0)), warnings()) == (whole, [])
    with pytest.raises(OperatorError, match=r"another release .* layers\.1\.engram\.[qk]_weight differs"):
        reply_with(release(tmp_path / "other", 1))
