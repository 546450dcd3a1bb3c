"""Gemma 4's configs, and its plan."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tf_actor.protocol.families.formats import Nvfp4, Plain
from tf_actor.protocol.families.registry import describe, footprint_of
from tf_actor.protocol.settings import ModelSettings, Settings, WorkerSettings

TEXT = {"model_type": "gemma4_text", "num_hidden_layers": 12}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 704}
VARIANTS = {
    "dense": KEYS_AS_VALUES | {"global_head_dim": 384, "tie_word_embeddings": False},
    "with experts": KEYS_AS_VALUES | EXPERTS,
    "small": {"num_kv_shared_layers": 5, "use_double_wide_mlp": True, "num_global_key_value_heads": 1},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_config_means_the_same_once_transformers_has_saved_it_and_its_plan_counts_every_matrix(name):
    spec, config = describe(TEXT | VARIANTS[name]), AutoConfig.for_model(**TEXT | VARIANTS[name])
    assert describe(json.loads(config.to_json_string())) == spec
    assert spec.unknown_keys == ()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    stored = sum(2 * each.numel() for each in model.parameters() if each.dim() > 1)
    assert footprint_of(spec, Settings(), 0).weights == stored


def test_only_layers_that_store_keys_have_pages():
    spec = describe(TEXT | VARIANTS["small"])
    assert [group.layers for group in spec.state_groups] == [(5,), (0, 1, 2, 3, 4, 6)]
    assert [spec.source_of(layer) for layer in range(4, 12)] == [4, 5, 6, 6, 6, 6, 6, 5]
    settings = Settings(model=ModelSettings(kv_cache_dtype="fp8"), workers=WorkerSettings(tp=2))
    assert footprint_of(spec, settings, 1).page_bytes == (32 * 2 * 2 * 512, 6 * 32 * 2 * 2 * 256)


def test_the_outer_config_decides_the_head_and_the_format():
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "novel": 1}
    outer |= {"tie_word_embeddings": False, "quantization_config": {"quant_algo": "NVFP4", "novel": 1}}
    spec = describe(outer | {"text_config": TEXT | {"novel": 1}, "vision_config": {"hidden_size": 8}})
    assert (spec.tied_embeddings, spec.formats.layers, spec.vision) == (False, Nvfp4(), None)
    assert spec.unknown_keys == ("novel", "text_config.novel", "quantization_config.novel")


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model", "model"])
def test_an_ignore_list_may_spell_the_decoder_in_any_way(root):
    stated = {"quant_algo": "NVFP4", "ignore": [f"{root}.layers.1.self_attn*", f"{root}.layers.2."]}
    spec = describe(TEXT | {"quantization_config": stated})
    found = [spec.formats.of(f"{spec.root}.layers.{layer}.self_attn.q_proj") for layer in (1, 2, 11)]
    assert found == [Plain(), Plain(), Nvfp4()]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 7}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 13}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "num_experts"),
        (EXPERTS | {"top_k_experts": 17}, "top_k_experts"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"global_head_dim": 33}, "head_dim"),
        ({"per_layer_config": {"05": {"head_dim": 64}}}, "per_layer_config"),
        ({"per_layer_config": {"05": {"intermediate_size": 64}}}, "intermediate_size"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters.sliding_attention"),
        (
            {
                "num_hidden_layers": 1,
                "rope_parameters": {"full_attention": {"rope_theta": 5, "type": "yarn"}},
            },
            "rope_type",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        describe(TEXT | changes)
