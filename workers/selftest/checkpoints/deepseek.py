"""Small random DeepSeek checkpoints, in the publisher's layout or as an EXL3 pack.

Recorded outputs depend on these values, so they come from the one generator that NumPy promises not to change.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from tf_actor.workers.selftest.checkpoints.deepseek_tokenizer import write_deepseek_tokenizer
from tf_actor.workers.selftest.checkpoints.trellis import random_trellis

Config = dict[str, Any]

_SHARED: Config = {
    "vocab_size": 384,
    "hidden_size": 256,
    "max_position_embeddings": 8192,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 24,
    "index_n_heads": 32,  # with few, many entries would score zero, and references break ties at will
    "index_head_dim": 32,
    "index_topk": 6,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "swiglu_limit": 2.0,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 512,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
V4 = _SHARED | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 1,
}
V41 = _SHARED | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 7,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 4],
    "engram_vocab_size": 100,
    "engram_num_embeddings": [1524, 2304],
    "engram_n_heads": 4,
    "engram_head_dim": 32,
    "engram_compressed_vocab_size": 249,
}
# One layer of each kind, for where layers are slow.
SHORT_V4 = V4 | {"num_hidden_layers": 2, "compress_ratios": [128, 4], "n_routed_experts": 2}
SHORT_V41 = V41 | {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "candidate_topk_blocks": 2,
    "candidate_block_size": 2,
    "index_topk": 3,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [1524],
    "n_routed_experts": 2,
}
_DSPARK: Config = {"dspark_block_size": 5, "dspark_noise_token_id": 383, "dspark_markov_rank": 32}
V4_WITH_MTP = SHORT_V4 | {
    "compress_ratios": [128, 4, 0],
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 3,
}
V4_WITH_DSPARK = (
    V4_WITH_MTP | _DSPARK | {"compress_ratios": [128, 4, 0, 0], "dspark_target_layer_ids": [0, 1]}
)
V41_WITH_DSPARK = (SHORT_V41 | _DSPARK) | {
    "compress_ratios": [2, 1, 1, 0, 0],
    "engram_layer_ids": [0],
    "num_nextn_predict_layers": 2,
    "dspark_target_layer_ids": [1, 2],
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 3,
}
_FORMATS: dict[str, Config | None] = {
    "plain": None,
    "native": {
        "quant_method": "fp8",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    },
    "exl3": {"quant_method": "exl3", "version": "1.4.2", "bits": 2.9, "head_bits": 6, "codebook": "mul1"},
}
_UNQUANTISED_IN_NATIVE = ("head", "compressor.wkv", "compressor.wgate", "indexer.wk")


def write_deepseek(
    folder: Path, config: Config, format: str = "plain", seed: int = 0, **overrides: Any
) -> Path:
    """Engram's tables get a shard of their own."""
    config = config | overrides
    folder.mkdir(parents=True, exist_ok=True)
    write_deepseek_tokenizer(folder)
    tensors = _Tensors(config, format, seed).stored
    tables = {name: tensors.pop(name) for name in list(tensors) if ".engram.embed." in name}
    shards = [part for part in (tensors, tables) if part]
    for number, shard in enumerate(shards, 1):
        name = f"model-0000{number}-of-00002.safetensors" if tables else "model.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
    outer: Config = {"bos_token_id": 0, "eos_token_id": 1} | (
        {"quantization_config": _FORMATS[format]} if _FORMATS[format] else {}
    )
    if config["model_type"] == "deepseek_v41":
        config = {"model_type": "deepseek_v41", "text_config": config | {"model_type": "deepseek_v41_text"}}
    (folder / "config.json").write_text(json.dumps(config | outer))
    return folder


class _Tensors:
    def __init__(self, config: Config, format: str, seed: int) -> None:
        self.stored: dict[str, Tensor] = {}
        self._config, self._format, self._seed = config, format, seed
        self._is_v41, self._hidden = config["model_type"] == "deepseek_v41", config["hidden_size"]
        self._normal("embed.weight", (config["vocab_size"], self._hidden))
        self._gain("norm", self._hidden)
        self._matrix("head", config["vocab_size"], self._hidden, size=2)
        if not self._is_v41:
            self._mixer("hc_head", 4, 1)
        for layer in range(config["num_hidden_layers"]):
            self._layer(
                f"layers.{layer}", config["n_routed_experts"], layer < config.get("num_hash_layers", 0)
            )
            self._compression(f"layers.{layer}.attn", layer)
        if config.get("num_nextn_predict_layers"):
            self._draft_layers(len(config["compress_ratios"]) - config["num_hidden_layers"])
        for layer, rows in zip(
            config.get("engram_layer_ids", ()), config.get("engram_num_embeddings", ()), strict=True
        ):
            self._engram(f"layers.{layer}.engram", rows)

    def _layer(self, name: str, experts: int, is_hashed: bool = False) -> None:
        for block in "attn", "ffn":
            self._mixer(f"{name}.hc_{block}", 24, 3)
            self._gain(f"{name}.{block}_norm", self._hidden)
        self._attention(f"{name}.attn")
        self._experts(f"{name}.ffn", experts, is_hashed)

    def _draft_layers(self, count: int) -> None:
        config, hidden, last = self._config, self._hidden, f"mtp.{count - 1}"
        for layer in range(count):
            self._layer(f"mtp.{layer}", config.get("dspark_n_routed_experts") or config["n_routed_experts"])
        self._gain(f"{last}.norm", hidden)
        if not self._is_v41:
            self._mixer(f"{last}.hc_head", 4, 1)
        if rank := config.get("dspark_markov_rank"):
            self._matrix("mtp.0.main_proj", hidden, len(config["dspark_target_layer_ids"]) * hidden)
            self._gain("mtp.0.main_norm", hidden)
            for factor in ("embed", "head") if self._is_v41 else ("markov_w1", "markov_w2"):
                self._normal(f"{last}.markov_head.{factor}.weight", (config["vocab_size"], rank), rank**-0.25)
        for side in "" if rank else "eh":
            self._matrix(f"mtp.0.{side}_proj", hidden, hidden)
            self._gain(f"mtp.0.{side}norm", hidden)

    def _attention(self, name: str) -> None:
        heads, width, rank, groups, out = map(
            self._config.__getitem__,
            ("num_attention_heads", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank"),
        )
        self._matrix(f"{name}.wq_a", rank, self._hidden)
        self._gain(f"{name}.q_norm", rank)
        self._matrix(f"{name}.wq_b", heads * width, rank)
        self._matrix(f"{name}.wkv", width, self._hidden)
        self._gain(f"{name}.kv_norm", width)
        self._normal(f"{name}.attn_sink", (heads,), mean=2, dtype=torch.float32)
        for part in [f".slice.{group}" for group in range(groups)] if self._format == "exl3" else [""]:
            self._matrix(f"{name}.wo_a{part}", out if part else groups * out, heads * width // groups)
        self._matrix(f"{name}.wo_b", self._hidden, groups * out, size=2)

    def _compression(self, name: str, layer: int) -> None:
        config, ratio = self._config, self._config["compress_ratios"][layer]
        heads, width = config["index_n_heads"], config["index_head_dim"]
        if layer in config["kv_source_layer_ids"] if self._is_v41 else ratio:
            self._compressor(f"{name}.compressor", ratio, config["head_dim"])
            if self._is_v41:
                self._matrix(f"{name}.indexer.wk", width, config["head_dim"])
                self._gain(f"{name}.indexer.k_norm", width)
        if layer in config["index_source_layer_ids"] if self._is_v41 else ratio == 4:
            self._matrix(f"{name}.indexer.wq_b", heads * width, config["q_lora_rank"])
            self._normal(f"{name}.indexer.weights_proj.weight", (heads, self._hidden), self._hidden**-0.5)
            if not self._is_v41:
                self._compressor(f"{name}.indexer.compressor", ratio, width)

    def _compressor(self, name: str, ratio: int, width: int) -> None:
        columns = 2 * width if ratio == 4 else width
        for matrix in ("wkv", "wgate")[:ratio]:
            self._matrix(f"{name}.{matrix}", columns, self._hidden)
        self._gain(f"{name}.norm", width)
        if not self._is_v41:
            self._normal(f"{name}.ape", (ratio, columns), dtype=torch.float32)

    def _experts(self, name: str, count: int, is_hashed: bool) -> None:
        config, width = self._config, self._config["moe_intermediate_size"]
        self._normal(f"{name}.gate.weight", (count, self._hidden), 2 * self._hidden**-0.5)
        if is_hashed:
            order = self._rng(name).rand(config["vocab_size"], count).argsort()
            self.stored[f"{name}.gate.tid2eid"] = torch.tensor(
                order[:, : config["num_experts_per_tok"]].copy()
            )
        else:
            self._normal(f"{name}.gate.bias", (count,), 0.3, dtype=torch.float32)
        for expert in ["shared_experts", *(f"experts.{expert}" for expert in range(count))]:
            self._matrix(f"{name}.{expert}.w1", width, self._hidden)
            self._matrix(f"{name}.{expert}.w3", width, self._hidden)
            self._matrix(f"{name}.{expert}.w2", self._hidden, width)

    def _engram(self, name: str, rows: int) -> None:
        width = self._config["engram_head_dim"]
        self._fp8(f"{name}.embed", rows, width, 1, 1.0)
        self._matrix(f"{name}.wkv", 5 * self._hidden, 3 * self._config["engram_n_heads"] * width)
        for side in "qk":
            self._normal(f"{name}.{side}_weight", (4, self._hidden))

    def _mixer(self, name: str, columns: int, scales: int) -> None:
        self._normal(
            f"{name}_fn", (columns, 4 * self._hidden), (4 * self._hidden) ** -0.5, dtype=torch.float32
        )
        self._normal(f"{name}_base", (columns,), dtype=torch.float32)
        self._normal(f"{name}_scale", (scales,), 0.3, 1, torch.float32)

    def _matrix(self, name: str, outputs: int, inputs: int, size: float = 1.0) -> None:
        rng, spread = self._rng(name), size * inputs**-0.5
        if self._format == "exl3" and outputs % 128 == 0:
            # Even a layer's experts differ in their bits.
            parts = random_trellis(rng, outputs, inputs, rng.randint(2, 9), size)
            self.stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        elif self._format != "native" or name.endswith(_UNQUANTISED_IN_NATIVE):
            self._normal(f"{name}.weight", (outputs, inputs), spread)
        elif ".experts." in name:
            self.stored[f"{name}.weight"] = torch.from_numpy(
                rng.randint(-128, 128, (outputs, inputs // 2), np.int8)
            )
            self._exponents(name, (outputs, inputs // 32), spread / 3)
        else:
            self._fp8(name, outputs, inputs, 32, spread)

    def _fp8(self, name: str, outputs: int, inputs: int, block_rows: int, spread: float) -> None:
        self._normal(f"{name}.weight", (outputs, inputs), 64, dtype=torch.float8_e4m3fn)
        self._exponents(name, (outputs // block_rows, inputs // 32), spread / 64)

    def _exponents(self, name: str, shape: tuple[int, ...], about: float) -> None:
        exponents = 127 + round(np.log2(about)) + self._rng(f"{name}.scale").randint(-1, 1, shape)
        self.stored[f"{name}.scale"] = torch.from_numpy(exponents.astype(np.uint8)).view(torch.float8_e8m0fnu)

    def _gain(self, name: str, width: int) -> None:
        self._normal(f"{name}.weight", (width,), 0.2, 1)

    def _normal(
        self,
        name: str,
        shape: tuple[int, ...],
        spread: float = 1.0,
        mean: float = 0.0,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.stored[name] = torch.from_numpy(self._rng(name).normal(mean, spread, shape)).float().to(dtype)

    def _rng(self, name: str) -> np.random.RandomState:
        return np.random.RandomState([self._seed, zlib.crc32(name.encode())])
