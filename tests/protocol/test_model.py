import json

import pytest

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.families.spec import MAX_CONTEXT

LEAST = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
}


@pytest.fixture
def read(tmp_path):
    def read(**changes):
        (tmp_path / "config.json").write_text(json.dumps(LEAST | changes))
        return read_model_spec(tmp_path)

    return read


def test_defaults_are_those_of_transformers(read):
    spec = read()
    assert (spec.key_heads, spec.head_width, spec.context) == (6, 16, 2048)
    assert (spec.norm_eps, spec.rope_theta, spec.tied_embeddings) == (1e-6, 10000, False)
    assert [group.layers for group in spec.state_groups] == [(0, 1, 2, 3)]


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_theta": 500, "rope_scaling": {"type": "default"}},
        {"rope_theta": 500, "rope_parameters": {"rope_theta": None}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        {"rope_scaling": {}, "rope_parameters": {"rope_theta": 500}},
    ],
)
def test_rope_theta_in_old_and_new_places(read, changes):
    assert read(**changes).rope_theta == 500


def test_keys_that_are_not_read_are_noted(read):
    assert read(use_cache=True, bos_token_id=1, novel_scale=2.0, unset=None).unknown_keys == ("novel_scale",)
    fp8 = {"quant_method": "fp8", "ignore": ["lm_head"], "sparsity_config": {"format": "dense"}, "novel": 1}
    assert read(quantization_config=fp8).unknown_keys == ("quantization_config.novel",)


def test_a_format_that_only_modelopts_own_file_tells_of_is_refused(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(OperatorError, match=r"hf_quant_config\.json: ModelOpt's .*NVFP4"):
        read()


@pytest.mark.parametrize("stated", [{"avg_bits": 2.9}, {"bits": 2.9}, {"bits": 3, "avg_bits": 2.9}])
def test_an_exl3_packs_mean_bits_under_either_name(read, stated):
    pack = {"quant_method": "exl3", "head_bits": 6} | stated
    spec = read(model_type="deepseek_v4", compress_ratios=[0] * 4, o_groups=2, quantization_config=pack)
    assert (spec.formats.layers.bits, spec.formats.head.bits) == (2.9, 6)
    assert "avg_bits" not in str(spec.unknown_keys)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"no_rope_layer_interval": 3, "sliding_window": 40, "max_window_layers": 28},
        {"no_rope_layers": [0, 1, 1, 0, 0], "use_sliding_window": True, "sliding_window": 40},
        {"use_sliding_window": True, "sliding_window": 40}
        | {"layer_types": ["sliding_attention"] + ["full_attention"] * 3},
    ],
)
def test_smollm3s_layers_are_those_of_transformers(read, changes):
    from transformers import AutoConfig

    config = LEAST | {"model_type": "smollm3", "num_attention_heads": 8} | changes
    spec, theirs = read(**config), AutoConfig.for_model(**config)
    for layer, kind in enumerate(theirs.layer_types):
        assert (layer in spec.unrotated_layers) == (not theirs.no_rope_layers[layer])
        assert (layer in spec.windowed_layers) == (kind == "sliding_attention")
    assert (spec.key_heads, spec.context) == (theirs.num_key_value_heads, theirs.max_position_embeddings)
    assert spec.rope_theta == theirs.rope_parameters["rope_theta"]
    assert spec.tied_embeddings == theirs.tie_word_embeddings
    assert not spec.unknown_keys


def test_context_is_capped(read):
    assert read(max_position_embeddings=2**40).context == MAX_CONTEXT


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"vocab_size": 2**21}, "vocab_size"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "not a multiple"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"hidden_size": 4}, "head_dim is 0"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": [1]}}, "rope_theta"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'llama3' needs"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8, "mscale": 1}}, "mscale"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 4}, "no sliding_window"),
        (
            {"model_type": "gpt_oss", "num_attention_heads": 8, "layer_types": ["full_attention"]},
            "names 1 layers",
        ),
        ({"model_type": "qwen3_moe", "num_experts": 4, "num_key_value_heads": 3}, "num_experts_per_tok is 8"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers names 2 layers"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq' is not supported"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 48]}}, "blocks of 48"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}},
            "pack-quantized",
        ),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear' is not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"is_causal": False}, "is_causal"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "mistral3"}, "'mistral3' is not supported"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "ModelOpt.*NVFP4"),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}}, "ModelOpt.*FP8"),
        (
            {
                "quantization_config": {
                    "quant_method": "fp8",
                    "quant_algo": "MIXED",
                    "moe_quant_algo": "NVFP4",
                }
            },
            "ModelOpt.*NVFP4",
        ),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ({"compression_config": {"format": "float-quantized"}}, "compression_config"),
        ({"model_type": "deepseek_v4", "mlp_layer_types": ["moe", "hash_moe"]}, "hash_moe after moe"),
        ({"model_type": "deepseek_v4", "compress_rates": {"compressed_sparse_attention": 8}}, "rates.* = 8"),
        (
            {"model_type": "deepseek_v4", "rope_parameters": {"main": {"rope_type": "yarn"}, "compress": {}}},
            "main's rope_type",
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_key(read, changes, named):
    with pytest.raises(OperatorError, match=rf"config\.json: .*{named}"):
        read(**changes)


@pytest.mark.parametrize(
    "content", [None, b"", b"[]", b'{"model_type": "lla', b"\xff\xfe", b'{"model_type": "llama"}']
)
def test_unreadable_configs(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(OperatorError, match=r"config\.json"):
        read_model_spec(tmp_path)
