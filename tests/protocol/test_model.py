import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import MXFP8, Exl3, Fp8, Grouped, Nvfp4, Plain
from tf_actor.protocol.families.registry import describe, footprint_of, read_model_spec
from tf_actor.protocol.families.spec import MAX_CONTEXT
from tf_actor.protocol.settings import Settings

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
    fp8 = {"quant_method": "fp8", "ignore": ["lm_head"], "novel": 1}
    assert read(quantization_config=fp8).unknown_keys == ("quantization_config.novel",)


def test_modelopts_own_file_is_read_unless_another_quantiser_came_later(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('\ufeff{"quantization": {"quant_algo": "NVFP4"}}')
    assert (
        read().formats.layers
        == read(quantization_config={"quant_method": "modelopt"}).formats.layers
        == Nvfp4()
    )
    assert read(quantization_config={"quant_method": "exl3"}).formats.layers == Exl3(8, "3inst")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(OperatorError, match=r"hf_quant_config\.json: ModelOpt's .*NVFP4_AWQ"):
        read()
    assert read(quantization_config={"quant_method": "exl3"}).formats.layers == Exl3(8, "3inst")
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "FP8", "producer": {"name": "modelopt"}}')
    assert read().formats.layers == Fp8() and not read().unknown_keys


@pytest.mark.parametrize(
    ("stated", "clean"),
    [
        (
            {"quant_method": "modelopt_fp4", "quant_algo": "nvfp4", "quantized_layers": None},
            {"quant_algo": "NVFP4"},
        ),
        ({"quant_method": "GPTQ", "desc_act": None, "sym": None, "format": None}, {"quant_method": "gptq"}),
        (
            {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"},
            {"quant_method": "gptq"},
        ),
        (
            {"quant_method": "fp8", "ignore": ["*attn*"]},
            {"quant_method": "fp8", "ignored_layers": ["*attn*"]},
        ),
    ],
)
def test_other_spellings_declare_the_same(read, stated, clean):
    assert read(quantization_config=stated) == read(quantization_config=clean)


_FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
_GPTQ = Grouped("gptq", 4, 128)


@pytest.mark.parametrize(
    ("stated", "formats"),
    [
        (
            {
                "quant_algo": "NVFP4",
                "exclude_modules": ["lm_head", "model.layers.1.mlp.gate", "*.layers.1.self_attn*"],
            },
            [Plain(), Nvfp4(), Nvfp4(), Plain()],
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "layers.1.mlp": {"quant_algo": "MXFP8"},
                    "lm_head": {"quant_algo": "FP8"},
                },
            },
            [Plain(), MXFP8, Plain(), Fp8()],
        ),
        (
            {"quant_method": "compressed-tensors", "ignore": ["re:.*head"]}
            | {
                "config_groups": {
                    "a": {"weights": _FP4},
                    "b": {"weights": {"type": "float"}, "targets": ["re:.*attn"]},
                }
            },
            [Fp8(), Nvfp4(), Nvfp4(), Plain()],
        ),
        (
            {
                "quant_method": "gptq",
                "lm_head": True,
                "dynamic": {r"-:.*\.10\.": {}, "+:.*gate": {"bits": 8}},
            },
            [_GPTQ, Grouped("gptq", 8, 128), Plain(), _GPTQ],
        ),
        (
            {
                "quant_method": "auto-round",
                "extra_config": {"model.layers.1.self_attn.q_proj": {"bits": 16}, "lm_head": {"bits": 4}},
            },
            [Plain(), _GPTQ, _GPTQ, _GPTQ],
        ),
    ],
)
def test_each_layers_declared_format(read, stated, formats):
    layers = (
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.mlp.gate_proj",
        "model.layers.10.mlp.up_proj",
        "lm_head",
    )
    spec = read(quantization_config=stated)
    assert [*map(spec.formats.of, layers)] == formats and not spec.unknown_keys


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
        ({"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 48]}}, "blocks of 48"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear' is not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"is_causal": False}, "is_causal"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "mistral3"}, "'mistral3' is not supported"),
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


def _compressed(format="pack-quantized", targets=("Linear",), **weights):
    groups = {"all": {"weights": weights, "targets": targets}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_algo": "W4A16_AWQ"}, "ModelOpt.*W4A16_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}},
            "NVFP4_SVD",
        ),
        ({"quant_method": "fp8", "moe_quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
        ({"quant_method": "modelopt"}, "names no quant_algo"),
        ({"quant_method": "awq", "version": "GEMV"}, "version = 'gemv'"),
        ({"quant_method": "awq", "bits": 8}, "bits = 8"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "bits": "4"}, "bits"),
        ({"quant_method": "gptq", "group_size": 16}, "of 16 inputs"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "gptq", "adapter": {"rank": 8}}, "adapter"),
        ({"quant_method": "gptq", "dynamic": {"+:(": {}}}, r"pattern '\('"),
        ({"quant_method": "auto-round", "extra_config": {"a": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation = 'hadamard'"),
        ({"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"quant_method": "auto-round", "extra_config": {"model.embed_tokens": {"bits": 8}}}, "embedding"),
        ({"quant_algo": "MIXED_PRECISION"}, "without quantized_layers"),
        (_compressed(targets=["re:.*embed_tokens$"]), "embedding"),
        (_compressed(num_bits=4, type="float", group_size=16, actorder="GROUP"), "actorder for floats"),
        ({"quant_method": "exl3", "codebook": "novel"}, "'novel'"),
        (_compressed("marlin-24"), "marlin-24"),
        (_compressed(num_bits=6), "num_bits = 6"),
        (_compressed(strategy="block"), "'block'"),
        (_compressed(targets=["Embedding"]), "'Embedding'"),
        (_compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(read, stated, named):
    with pytest.raises(OperatorError, match=rf"config\.json: .*{named}"):
        read(quantization_config=stated)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_hybrids_plan_counts_every_matrix(model_type):
    config = {"model_type": model_type, "num_hidden_layers": 4, "linear_num_value_heads": 48}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    sizes = (
        each.numel() * (4 if "conv1d" in name else 2)
        for name, each in model.named_parameters()
        if each.dim() > 1
    )
    assert footprint_of(describe(config), Settings(), 0).weights == sum(sizes)
