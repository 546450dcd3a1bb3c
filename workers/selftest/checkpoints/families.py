"""A tiny random checkpoint of each family, as transformers writes it, and quantised copies of some."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tf_actor.protocol.families.formats import INT8_GROUP
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_model

Quantised = tuple[dict[str, Tensor], Tensor]
"""What is stored for a tensor, and the values that this stands for."""
Quantiser = Callable[[str, Tensor], Quantised | None]

_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _MOE | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": ("qwen3_moe", _MOE | {"mlp_only_layers": [1]}),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0, 0, 1], "use_sliding_window": True, "sliding_window": 40}
        | {"attention_bias": True, "rope_parameters": _YARN},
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
    model_type, config = FAMILIES[name]
    return write_tiny_model(folder, model_type, **config | overrides)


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
        {name: tensor.float().contiguous() for name, tensor in meant.items()},
        source / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def as_mxfp4(name: str, tensor: Tensor) -> Quantised | None:
    """Random codes, read back by transformers' own loader."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def as_fp8(scale_name: str, block: tuple[int | None, int | None]) -> Quantiser:
    """`block` is the outputs and inputs that share a scale, with None for all."""

    def quantise(name: str, tensor: Tensor) -> Quantised | None:
        if not name.endswith("_proj.weight"):
            return None
        rows, columns = (part or whole for part, whole in zip(block, tensor.shape, strict=True))
        scales = torch.rand(-(-len(tensor) // rows), -(-tensor.shape[1] // columns)) / 100 + 0.005
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            : len(tensor), : tensor.shape[1]
        ]
        codes = (tensor.float() / spread).to(torch.float8_e4m3fn)
        stored = scales.squeeze() if block == (None, None) else scales
        return {name: codes, name.replace("weight", scale_name): stored}, codes.float() * spread

    return quantise


def as_int8(name: str, tensor: Tensor) -> Quantised | None:
    """It is stored as it is, and `--quantization int8` should make these values of it."""
    if not name.endswith(("_proj.weight", "lm_head.weight")):
        return None
    groups = torch.split(tensor.float(), INT8_GROUP, dim=1)
    steps = [group.abs().amax(dim=1, keepdim=True) / 127 for group in groups]
    rounded = [(group / step).round() * step for group, step in zip(groups, steps, strict=True)]
    return {name: tensor}, torch.cat(rounded, dim=1)


_CHANNELS = {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FORMATS: dict[str, tuple[str, dict[str, Any] | None, Quantiser]] = {
    "fp8 by tensor": ("mistral", {"quant_method": "fp8"}, as_fp8("weight_scale", (None, None))),
    "fp8 by channel": (
        "llama3",
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": _CHANNELS},
        as_fp8("weight_scale", (1, None)),
    ),
    "fp8 by block": (
        "qwen3_moe",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]},
        as_fp8("weight_scale_inv", (64, 64)),
    ),
    "int8": ("llama3", None, as_int8),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4),
}
"""Each one's family, and the arguments for `write_quantised`."""
