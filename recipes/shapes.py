"""A model's shape without a network: from its folder, the hub's cache, or what its publisher states."""

from pathlib import Path
from typing import Any

from tf_actor.protocol.configs.reading import describe
from tf_actor.protocol.model import ModelSpec, read_model_spec
from tf_actor.recipes.preflight.weights import stored_weights

PUBLISHED: dict[str, dict[str, Any]] = {
    "openai/gpt-oss-120b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "meta-llama/Llama-3.3-70B-Instruct": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    },
    "Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1-2.9-bpw": {
        "model_type": "deepseek_v41",
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "engram_layer_ids": [1, 14],
        "engram_num_embeddings": [384_006_168, 384_016_682],
        "quantization_config": {"quant_method": "exl3", "bits": 2.9, "head_bits": 6},
    },
}
"""The sizes in the configs of the shipped recipes' models, where they are not the family's defaults. For plans only."""

PUBLISHED_BYTES = {"Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1-2.9-bpw": 196 << 30}
"""Of their weights' files. For plans only."""


def known_shape(model: str) -> tuple[ModelSpec, str] | None:
    """Also where it came from. Raises OperatorError for a config that cannot be served."""
    if (folder := stored_weights(model).folder) is not None:
        return read_model_spec(Path(folder)), "its config.json"
    return (describe(PUBLISHED[model]), "its published config") if model in PUBLISHED else None
