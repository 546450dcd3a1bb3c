"""The configs of Qwen3.5's decoders."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import describe

TEXT = {"model_type": "qwen3_5_text"}
ROPE = {"rope_type": "default", "rope_theta": 1e7}
VARIANTS = {
    "defaults": TEXT,
    "experts": {"model_type": "qwen3_5_moe_text"},
    "an interval": TEXT | {"full_attention_interval": 3, "partial_rotary_factor": 0.5},
    "sections": TEXT | {"rope_parameters": ROPE | {"mrope_section": [24, 3, 5], "mrope_interleaved": True}},
    "two shares": TEXT
    | {"partial_rotary_factor": 0.5, "rope_parameters": ROPE | {"partial_rotary_factor": 1}},
    "attention alone": TEXT | {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_config_means_what_it_does_to_transformers(name):
    spec, config = describe(VARIANTS[name]), AutoConfig.for_model(**json.loads(json.dumps(VARIANTS[name])))
    assert describe(json.loads(config.to_json_string())) == spec and spec.unknown_keys == ()
    rotary = Qwen3_5TextRotaryEmbedding(config)
    axes = torch.arange(3)[:, None].repeat(1, len(rotary.inv_freq))
    assert list(spec.rotary_axes) * 2 == rotary.recomposition_frequencies(axes).tolist()


def test_a_snapshot_of_the_27b_weighs_as_much_as_75_pages():
    attending, recurrent = describe(
        TEXT | {"num_hidden_layers": 64, "linear_num_value_heads": 48}
    ).state_groups
    assert attending.layers == tuple(range(3, 64, 4)) and (len(recurrent.layers), recurrent.weight) == (
        48,
        75,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"linear_num_value_heads": 24},
        {"linear_conv_kernel_dim": 0},
        {"partial_rotary_factor": 0.02},
        {"partial_rotary_factor": 2},
        {"partial_rotary_factor": 1e308},
        {"layer_types": ["linear_attention"] * 32},
        {"layer_types": ["full_attention"]},
        {"layer_types": ["sliding_attention"] * 32},
        {"mrope_interleaved": False},
        {"mlp_only_layers": [0], "model_type": "qwen3_5_moe_text"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_would_compute_wrongly_is_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        describe(TEXT | change)


def test_every_rank_needs_a_recurrent_head():
    with pytest.raises(OperatorError, match="2 linear attention heads"):
        describe(TEXT | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}).split_heads(4)
