"""DeepSeek-V4's config as transformers saves it, put back into the form that DeepSeek publishes."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tf_actor.protocol.families.fields import Amount, Count, require

_Attention = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class _Resaved(Struct):
    """The keys that only transformers writes. Where both forms are given, it goes by these."""

    layer_types: list[_Attention] | None = None
    compress_rates: dict[_Attention, int] | None = None
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    partial_rotary_factor: Amount | None = None


class _Ropes(Struct):
    main: dict[str, Any]
    compress: dict[str, Any]


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    resaved = msgspec.convert(config, _Resaved)
    published = {key: value for key, value in config.items() if key not in _Resaved.__struct_fields__}
    for kind, ratio in (resaved.compress_rates or {}).items():
        require(f"compress_rates.{kind}", ratio, _RATIOS[kind])
    if resaved.layer_types:
        published["compress_ratios"] = [_RATIOS[kind] for kind in resaved.layer_types]
    if kinds := resaved.mlp_layer_types:
        published["num_hash_layers"] = hashed = kinds.count("hash_moe")
        if "moe" in kinds[:hashed]:
            raise ValueError("mlp_layer_types with hash_moe after moe is not supported")
    if share := resaved.partial_rotary_factor:
        published["qk_rope_head_dim"] = int(msgspec.convert(config.get("head_dim", 512), Count) * share)
    ropes = config.get("rope_parameters")
    if isinstance(ropes, dict) and "compress" in ropes:
        published |= _flat_ropes(msgspec.convert(ropes, _Ropes), share)
    return published


def _flat_ropes(ropes: _Ropes, share: float | None) -> dict[str, Any]:
    """Layers without entries have the `main` one."""
    require("rope_parameters.main's rope_type", ropes.main.get("rope_type"), None, "default")
    flat: dict[str, Any] = {"rope_scaling": None, "rope_parameters": ropes.compress}
    for key, rope in ("rope_theta", ropes.main), ("compress_rope_theta", ropes.compress):
        require("the rope's partial_rotary_factor", rope.pop("partial_rotary_factor", share), share)
        if "rope_theta" in rope:
            flat[key] = rope["rope_theta"]
    return flat
