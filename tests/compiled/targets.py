"""The models and GPUs that kernels are compiled for: the recipes' own, and a few for the other formats."""

from typing import NamedTuple

from tf_actor.protocol.families.dflash import describe_block_drafter
from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.recipes.setup.shapes import PUBLISHED
from tf_actor.workers.selftest.checkpoints.drafters import DSPARK


class Gpu(NamedTuple):
    """From NVIDIA's data sheets, but for the link, which is a guess."""

    capability: int
    processors: int
    shared_bytes: int
    """The most that one program may opt in to."""
    hertz: float
    bytes_a_second: float
    products_a_second: float
    """Dense multiplications in bfloat16, summed in float32."""
    link_seconds: float
    link_bytes_a_second: float


GPUS = {
    "H100": Gpu(90, 132, 227 * 1024, 1.75e9, 3.35e12, 495e12, 10e-6, 300e9),
    "RTX PRO 6000": Gpu(120, 188, 99 * 1024, 2.6e9, 1.79e12, 252e12, 15e-6, 40e9),
    "RTX 3090": Gpu(86, 82, 99 * 1024, 1.7e9, 936e9, 35.6e12, 15e-6, 20e9),
    "DGX Spark": Gpu(121, 48, 99 * 1024, 2.4e9, 273e9, 59e12, 30e-6, 20e9),
}


class Model(NamedTuple):
    config: dict
    gpu: str
    ranks: int = 1
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    drafter: ModelSpec | None = None
    """This is what `--draft-model` names. Without it, a model's own draft layers are compiled."""

    @property
    def spec(self):
        return describe(self.config)

    def with_layers(self, count):
        """A config without `layer_types` then has one layer of each kind."""
        fewer = {"num_hidden_layers": count, "full_attention_interval": count}
        nested = self.config.get("text_config")
        return describe(self.config | ({"text_config": nested | fewer} if nested else fewer))


_LLAMA = PUBLISHED["meta-llama/Llama-3.3-70B-Instruct"]
_SMOL = {"vocab_size": 49_152, "hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15}
_QWEN = {"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144}
_NARROW = {"vocab_size": 384, "hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 2}
_BLOCKS_OF_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_LLAMA_8B = PUBLISHED["meta-llama/Llama-3.1-8B"]
_QWEN_30B = _QWEN | {"num_attention_heads": 32, "head_dim": 128, "num_hidden_layers": 48}
_GPTQ = {
    "quant_method": "gptq",
    "desc_act": True,
    "sym": False,
    "dynamic": {r".*experts\.1\.down_proj": {"bits": 8}},
}
_MIXED = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "a": {
            "targets": ["re:.*down_proj", "re:.*o_proj"],
            "weights": {"num_bits": 4, "group_size": 32, "symmetric": False},
        },
        "b": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}},
    },
}
_GEMMA = PUBLISHED["nvidia/Gemma-4-31B-IT-NVFP4"]
_GEMMA_26B = _GEMMA | {
    "text_config": _GEMMA["text_config"]
    | {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "quantization_config": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "self_attn", "mlp"]},
}
_QWEN_35B = PUBLISHED["nvidia/Qwen3.6-35B-A3B-NVFP4"]
_QWEN_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
}
_QWEN_27B |= {"num_attention_heads": 24, "linear_num_value_heads": 48}
# It reads the two layers that are compiled of its model.
_DSPARK = describe_block_drafter(
    DSPARK
    | {"transformer_layer_config": _LLAMA_8B | {"model_type": "qwen3", "num_hidden_layers": 2}}
    | {"aux_hidden_state_layer_ids": [1, 2], "block_size": 8, "markov_rank": 256, "draft_vocab_size": 32_000}
)

DEEPSEEK = "DeepSeek-V4.1-Flash in EXL3"
RECIPE_MODELS = {
    "Llama-3.1-8B": Model(_LLAMA_8B, "H100"),
    "Llama-3.3-70B": Model(_LLAMA, "H100", 4),
    "gpt-oss-120b": Model(PUBLISHED["openai/gpt-oss-120b"], "RTX PRO 6000", 2),
    "Llama-3.3-70B in NVFP4": Model(PUBLISHED["nvidia/Llama-3.3-70B-Instruct-NVFP4"], "DGX Spark"),
    DEEPSEEK: Model(PUBLISHED["Mia-AiLab/DeepSeek-V4.1-Flash-1017-EXL3-EAQ-v1-2.9-bpw"], "DGX Spark", 2),
}
MODELS = RECIPE_MODELS | {
    "Biases after one step of inputs": Model(
        _NARROW | {"model_type": "qwen2", "num_key_value_heads": 1, "num_hidden_layers": 2}, "H100"
    ),
    "SmolLM2-360M in int8": Model(
        _SMOL | {"model_type": "llama", "num_key_value_heads": 5, "num_hidden_layers": 32},
        "RTX PRO 6000",
        1,
        "int8",
    ),
    "Llama-3.3-70B in FP8": Model(
        _LLAMA | {"quantization_config": {"quant_method": "fbgemm_fp8"}}, "H100", 2
    ),
    "Qwen3-30B-A3B in FP8": Model(
        _QWEN_30B | _BLOCKS_OF_FP8,
        "H100",
        2,
    ),
    "Qwen3-30B-A3B in AWQ and NVFP4, with an FP8 cache": Model(
        _QWEN_30B | {"quantization_config": _MIXED}, "H100", kv_cache_dtype="fp8"
    ),
    "Qwen3-30B-A3B in GPTQ, with an FP8 cache": Model(
        _QWEN_30B | {"quantization_config": _GPTQ}, "RTX 3090", kv_cache_dtype="fp8"
    ),
    "Gemma-4-31B in NVFP4": Model(_GEMMA, "RTX PRO 6000"),
    "Gemma-4-26B-A4B in NVFP4, with an FP8 cache": Model(_GEMMA_26B, "DGX Spark", 2, kv_cache_dtype="fp8"),
    "Qwen3.6-35B-A3B in NVFP4": Model(_QWEN_35B, "DGX Spark"),
    "Qwen3.5-27B in FP8, with an FP8 cache": Model(
        _QWEN_27B | _BLOCKS_OF_FP8, "H100", 2, kv_cache_dtype="fp8"
    ),
    "Llama-3.1-8B in int4, with DSpark": Model(_LLAMA_8B, "RTX PRO 6000", 1, "int4", drafter=_DSPARK),
    "gpt-oss-120b in EXL3": Model(
        PUBLISHED["openai/gpt-oss-120b"]
        | {"quantization_config": {"quant_method": "exl3", "bits": 4, "head_bits": 6}},
        "DGX Spark",
    ),
}
SLOTS, CHUNK_ROWS, CONTEXT = 48, 2048, 131_072
