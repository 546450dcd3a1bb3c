"""A tiny quantised checkpoint for each way that the kernels have of reading one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor

from tf_actor.protocol.families.formats import Grouped
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.quantisers import (
    MATRICES,
    Quantiser,
    as_exl3,
    as_fp8,
    as_grouped,
    as_int4,
    as_int8,
    as_mxfp4,
    as_mxfp8,
    as_nvfp4,
    by_pattern,
    with_cache_scales,
    with_experts_apart,
)

WHOLE_GROUPS = {"intermediate_size": 256, "moe_intermediate_size": 64}


class Sample(NamedTuple):
    family: str
    config: dict[str, Any] | None
    """This is its `quantization_config`."""
    quantise: Quantiser
    shape: Mapping[str, Any] = {}
    """These keys of the family's config differ."""
    settings: Mapping[str, Any] = {}
    """It is served with these."""

    def write(self, source: Path, folder: Path, **shape: Any) -> Path:
        """See `write_quantised`."""
        written = write_family(source, self.family, **{**self.shape, **shape})
        return write_quantised(written, folder, self.config, self.quantise)


def write_quantised(source: Path, folder: Path, config: dict[str, Any] | None, quantise: Quantiser) -> Path:
    """Copy a checkpoint. The source is left holding the quantised values in float32, as the reference."""
    folder.mkdir()
    for path in source.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    described = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | {"quantization_config": config}))
    stored: dict[str, Tensor] = {}
    meant = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        parts, meant[name] = quantise(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(
        {
            name: (each.float() if each.is_floating_point() else each).contiguous()
            for name, each in meant.items()
        },
        source / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def order_of_inputs(name: str) -> str:
    """GPTQ gives matrices that read the same inputs the same order. Here the first layer's do not have it."""
    return (
        name
        if ".layers.0." in name or name.endswith(("o_proj.weight", "down_proj.weight"))
        else name.rsplit(".", 2)[0]
    )


_MIXED_ALGORITHMS = {
    "k_proj": "MXFP8",
    "q_proj": "FP8",
    "experts.1": "FP8",
    "experts": "NVFP4",
    "lm_head": "NVFP4",
}
_HYBRID_ALGORITHMS = dict.fromkeys(("self_attn", "in_proj_qkv", "in_proj_z", "out_proj"), "FP8")
_HYBRID_ALGORITHMS |= dict.fromkeys(("experts", "shared_expert", "lm_head"), "NVFP4")
_CHANNELS = {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FORMATS: dict[str, Sample] = {
    "fp8 by tensor": Sample("mistral", {"quant_method": "fp8"}, as_fp8("weight_scale", (None, None))),
    "fp8 by channel": Sample(
        "llama3",
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": _CHANNELS},
        as_fp8("weight_scale", (1, None)),
    ),
    "fp8 by block": Sample(
        "qwen3_moe",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]},
        as_fp8("weight_scale_inv", (64, 64)),
    ),
    "int8": Sample("llama3", None, as_int8, settings={"quantization": "int8"}),
    "mxfp4": Sample("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4),
    "int4": Sample("llama3", None, as_int4, settings={"quantization": "int4"}),
    "nvfp4 and fp8, mixed": Sample(
        "qwen3_moe",
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {name: {"quant_algo": each} for name, each in _MIXED_ALGORITHMS.items()},
        },
        by_pattern(
            {
                "k_proj": as_mxfp8,
                r"q_proj|layers.0.*experts.1": as_fp8("weight_scale", (None, None)),
                "experts|lm_head": as_nvfp4(True),
            }
        ),
        WHOLE_GROUPS,
    ),
    "nvfp4 and fp8 around a recurrence": Sample(
        "qwen3_5_moe",
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {name: {"quant_algo": each} for name, each in _HYBRID_ALGORITHMS.items()},
        },
        with_experts_apart(
            by_pattern(
                {
                    rf"_attn\..*{MATRICES}": as_fp8("weight_scale", (None, None)),
                    f"expert.*{MATRICES}|lm_head": as_nvfp4(True),
                }
            )
        ),
        WHOLE_GROUPS | {"shared_expert_intermediate_size": 96},
    ),
    "awq": Sample(
        "qwen2",
        {"quant_method": "awq", "group_size": 32},
        by_pattern({MATRICES: as_grouped(Grouped("awq", 4, 32, symmetric=False))}),
        {"intermediate_size": 256},
    ),
    "gptq, reordered": Sample(
        "qwen3_moe",
        {
            "quant_method": "gptq",
            "group_size": 32,
            "desc_act": True,
            "dynamic": {"+:.*_attn": {"bits": 8, "sym": False}},
        },
        by_pattern(
            {
                f"_attn.*{MATRICES}": as_grouped(
                    Grouped("gptq", 8, 32, symmetric=False, reordered=True), order_of_inputs
                ),
                MATRICES: as_grouped(Grouped("gptq", 4, 32, reordered=True), order_of_inputs),
            }
        ),
        WHOLE_GROUPS,
    ),
    "exl3": Sample(
        "qwen2",
        {"quant_method": "exl3", "bits": 3, "head_bits": 6},
        by_pattern({"_attn": as_exl3("3inst", 4), "mlp": as_exl3("mcg", 3), "lm_head": as_exl3("mul1", 6)}),
    ),
    "nvfp4 with a GELU gate, and an fp8 cache of wide heads": Sample(
        "gemma4 with experts",
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "self_attn", "router"]},
        with_experts_apart(by_pattern({"[kv]_proj": with_cache_scales, "mlp|experts": as_nvfp4(True)})),
        WHOLE_GROUPS | {"head_dim": 256, "global_head_dim": 512},
        {"kv_cache_dtype": "fp8"},
    ),
    "fp8 cache": Sample("gpt_oss", None, with_cache_scales, settings={"kv_cache_dtype": "fp8"}),
}
