"""A config's `quantization_config`. Which matrices it covers is told by the tensors themselves."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from tf_actor.protocol.families.fields import Amount, Count, require
from tf_actor.protocol.families.formats import Exl3, Fp8, Mxfp4, StoredFormats

# These say which matrices were left out and how activations would be rounded, or are bookkeeping.
HARMLESS_KEYS = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "activation_scheme", "activation_scale_ub"),
    *("quantization_status", "global_compression_ratio", "version"),
    *("scale_fmt", "calibration", "out_scales", "mtp_bits", "vision_bits", "original_quantization_config"),
)


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    block_structure: tuple[Count, Count] | None = None


class _Group(Struct):
    weights: _Weights


class Quantization(Struct):
    quant_method: str | None = None
    fmt: str = "e4m3"
    weight_block_size: tuple[Count, Count] | None = None
    # compressed-tensors' own.
    format: str | None = None
    config_groups: dict[str, _Group] = {}
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None
    # DeepSeek's own.
    expert_dtype: str | None = None
    # EXL3's own.
    codebook: str = "mul1"
    bits: Amount = 8
    avg_bits: Amount | None = None
    head_bits: Amount = 8


def refuse_foreign_formats(config: dict[str, Any]) -> None:
    """These give no `quant_method`, or that of the checkpoint that they were made from."""
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and (algorithm := stated.get("moe_quant_algo") or stated.get("quant_algo")):
        raise ValueError(f"ModelOpt's quantisation {algorithm!r} is not supported")
    if config.get("quantization"):
        raise ValueError("MLX's quantisation (the key `quantization`) is not supported")
    if config.get("compression_config") and not stated:
        raise ValueError("compression_config, the former name of quantization_config, is not supported")


def describe_formats(config: Quantization | None, methods: Collection[str]) -> StoredFormats:
    """`methods` are the values of `quant_method` that the family can serve."""
    if config is None:
        return StoredFormats()
    require("quantization_config.quant_method", config.quant_method, *methods)
    return _METHODS[config.quant_method](config)


def _describe_fp8(config: Quantization) -> StoredFormats:
    _refuse_extras(config)
    require("quantization_config.fmt", config.fmt, "e4m3")
    block = (
        _compressed_block(config) if config.quant_method == "compressed-tensors" else config.weight_block_size
    )
    if block and block[1] != 32 and block[1] % 64:
        raise ValueError(f"quantization_config's blocks of {block[1]} inputs are not supported")
    return StoredFormats(Fp8(block), Fp8(block))


def _describe_mxfp4(config: Quantization) -> StoredFormats:
    _refuse_extras(config)
    return StoredFormats(routed_experts=Mxfp4())


def _describe_exl3(config: Quantization) -> StoredFormats:
    require("quantization_config.codebook", config.codebook, "mul1")
    layers = Exl3(config.avg_bits or config.bits)
    return StoredFormats(layers, layers, Exl3(config.head_bits))


_METHODS: dict[str | None, Callable[[Quantization], StoredFormats]] = {
    "fp8": _describe_fp8,
    "fbgemm_fp8": _describe_fp8,
    "compressed-tensors": _describe_fp8,
    "mxfp4": _describe_mxfp4,
    "exl3": _describe_exl3,
}


def _refuse_extras(config: Quantization) -> None:
    for key in "kv_cache_scheme", "transform_config":
        require(f"quantization_config.{key}", getattr(config, key), None, {})
    sparsity = config.sparsity_config or {}
    require("quantization_config.sparsity_config's format", sparsity.get("format"), None, "dense")


def _compressed_block(config: Quantization) -> tuple[int, int] | None:
    require("quantization_config.format", config.format, "float-quantized", "naive-quantized")
    schemes = [group.weights for group in config.config_groups.values()]
    for weights in schemes:
        kind = weights.type, weights.num_bits, weights.symmetric
        require("quantization_config's weights", kind, ("float", 8, True))
        require("quantization_config's strategy", weights.strategy, "tensor", "channel", "block")
        require("quantization_config's block_structure", weights.block_structure, schemes[0].block_structure)
    return schemes[0].block_structure if schemes else None
