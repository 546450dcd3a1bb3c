"""A tiny random checkpoint of each family, as transformers writes it."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA, write_tiny_model

_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
_GEMMA = {
    "sliding_window": 40,
    "final_logit_softcapping": 4.0,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LARGE_GEMMA = _GEMMA | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
_EMBEDDER = {"mm_embed_dim": 8, "mm_posemb_size": 8, "output_proj_dims": 8, "patch_size": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}


def _delta_net(keys: int, values: int, key_width: int, value_width: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": keys, "linear_num_value_heads": values, "full_attention_interval": 2}
    return heads | {"linear_key_head_dim": key_width, "linear_value_head_dim": value_width}


FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _MOE | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": ("qwen3_moe", _MOE | {"mlp_only_layers": [1]}),
    "qwen3_5": (
        "qwen3_5_text",
        _delta_net(keys=2, values=8, key_width=128, value_width=16)
        | {"head_dim": 32, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _delta_net(keys=3, values=9, key_width=20, value_width=24)
        | _MOE
        | {"shared_expert_intermediate_size": 72, "linear_conv_kernel_dim": 3, "attention_bias": True}
        | {"head_dim": 24, "rope_parameters": _YARN | {"partial_rotary_factor": 0.5}},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0, 0, 1], "use_sliding_window": True, "sliding_window": 40}
        | {"attention_bias": True, "rope_parameters": _YARN},
    ),
    # Its heads are as wide as the published ones.
    "gemma4": ("gemma4", _LARGE_GEMMA | {"around": {"vision_config": _TOWER | {"head_dim": 8}}}),
    "gemma4 with experts": (
        "gemma4_text",
        _LARGE_GEMMA
        | {"head_dim": 16, "global_head_dim": 40, "attention_bias": True}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 72},
    ),
    "gemma4 with shared keys": (
        "gemma4_text",
        _GEMMA
        | {"head_dim": 16, "global_head_dim": 32, "tie_word_embeddings": False}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 320}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        _GEMMA | {"head_dim": 16, "global_head_dim": 32, "around": {"vision_config": _EMBEDDER}},
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "intermediate_size": 160,
            "head_dim": 16,
            "sliding_window": 40,
            "swiglu_limit": 2.0,
        }
        | {"max_position_embeddings": 131_072},
    ),
}


def write_family(folder: Path, name: str, **overrides: Any) -> Path:
    """`layer_types` repeats to the last layer. Layers that share keys come after at least one whole turn of it."""
    model_type, own = FAMILIES[name]
    config: dict[str, Any] = TINY_LLAMA | own | overrides
    if turn := own.get("layer_types"):
        layers = max(config["num_hidden_layers"], len(turn) + config.get("num_kv_shared_layers", 0))
        config |= {"num_hidden_layers": layers, "layer_types": [*islice(cycle(turn), layers)]}
    return write_tiny_model(folder, model_type, **config)
