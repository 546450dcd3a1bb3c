"""Small random drafters of every kind, each with a model to draft for.

Recorded outputs depend on these values, so they come from the one generator that NumPy promises not to change.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA

Shapes = Mapping[str, tuple[int, ...]]

_WEIGHTS = "model.safetensors"
_VOCABULARY, _HIDDEN = TINY_LLAMA["vocab_size"], TINY_LLAMA["hidden_size"]
_MARKOV_RANK, _KNOWN_TOKENS = 32, 150
_BLOCK_DECODER = {
    "model_type": "qwen3",
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
DFLASH = _BLOCK_DECODER | {
    "architectures": ["DFlashDraftModel"],
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 20,
    "block_size": 6,
    "num_target_layers": TINY_LLAMA["num_hidden_layers"],
    "dflash_config": {"mask_token_id": 299, "target_layer_ids": [0, 2]},
}
DSPARK = {
    "architectures": ["DSparkSpeculator"],
    "speculators_model_type": "dspark",
    "transformer_layer_config": _BLOCK_DECODER,
    "aux_hidden_state_layer_ids": [1, 3],
    "block_size": 5,
    "mask_token_id": 299,
    "draft_vocab_size": _KNOWN_TOKENS,
    "markov_rank": _MARKOV_RANK,
}


def write_steady(folder: Path, family: str, **overrides: Any) -> Path:
    """This is `write_family`, with values that no release of torch changes."""
    path = write_family(folder, family, **overrides) / _WEIGHTS
    _save({name: tuple(each.shape) for name, each in load_file(path).items()}, path)
    return folder


def write_with_mtp(folder: Path, family: str, **overrides: Any) -> Path:
    """The draft layer has the shape of the model's last, which attends."""
    path = write_family(folder, family, mtp_num_hidden_layers=1, **overrides) / _WEIGHTS
    shapes = {name: tuple(each.shape) for name, each in load_file(path).items()}
    last = f".layers.{json.loads((folder / 'config.json').read_text())['num_hidden_layers'] - 1}."
    head = {
        f"mtp.layers.0.{name.partition(last)[2]}": shape for name, shape in shapes.items() if last in name
    }
    norms = {
        f"mtp.{name}.weight": (_HIDDEN,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    _save(shapes | head | norms | {"mtp.fc.weight": (_HIDDEN, 2 * _HIDDEN)}, path)
    return folder


def write_block_drafter(folder: Path, config: Mapping[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, tables = dict(_block_decoder_shapes()), {}
    if config.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = _VOCABULARY, _MARKOV_RANK
        shapes["markov_head.markov_w2.weight"] = _KNOWN_TOKENS, _MARKOV_RANK
        tables = {"d2t": torch.arange(_KNOWN_TOKENS), "t2d": torch.arange(_VOCABULARY) % 2 == 0}
    _save(shapes, folder / _WEIGHTS, tables)
    return folder


def _block_decoder_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from (
        ("fc.weight", (_HIDDEN, 2 * _HIDDEN)),
        ("hidden_norm.weight", (_HIDDEN,)),
        ("norm.weight", (_HIDDEN,)),
    )
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (32,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (64, _HIDDEN)),
        **dict.fromkeys(("self_attn.q_proj", "mlp.gate_proj", "mlp.up_proj"), (128, _HIDDEN)),
        **dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), (_HIDDEN, 128)),
    }
    yield from ((f"layers.{index}.{name}.weight", shape) for index in (0, 1) for name, shape in layer.items())


def _save(shapes: Shapes, path: Path, others: Mapping[str, Tensor] | None = None) -> None:
    save_file(
        {name: _random(name, shape) for name, shape in shapes.items()} | dict(others or {}),
        path,
        {"format": "pt"},
    )


def _random(name: str, shape: tuple[int, ...]) -> Tensor:
    mean, spread = (0.7, 0.2) if "norm" in name else (0, 1.5 * shape[-1] ** -0.5)
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(
        mean - 3 * name.endswith("A_log"), spread, shape
    )
    return torch.from_numpy(values).to(torch.bfloat16)
