"""Every `quant_method` that can be served, and reading a config's quantisation as one of them."""

from typing import Any

import msgspec

from tf_actor.protocol.families.fields import require
from tf_actor.protocol.families.formats import NESTED_ROOT, Plain, StoredFormats
from tf_actor.protocol.families.quantization.compressed_tensors import CompressedTensors
from tf_actor.protocol.families.quantization.grouped import AutoRound, Awq, Gptq
from tf_actor.protocol.families.quantization.method import Method
from tf_actor.protocol.families.quantization.modelopt import ModelOpt
from tf_actor.protocol.families.quantization.native import Exl3Method, Fp8Method, Mxfp4Method

Stated = dict[str, Any] | None
"""This is a `quantization_config`."""

METHODS: dict[str, type[Method]] = {
    "fp8": Fp8Method,
    "fbgemm_fp8": Fp8Method,
    "mxfp4": Mxfp4Method,
    "exl3": Exl3Method,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
}


def refuse_foreign_formats(config: dict[str, Any]) -> None:
    """These give no `quant_method`, or that of the checkpoint that they were made from."""
    if config.get("quantization"):
        raise ValueError("MLX's quantisation (the key `quantization`) is not supported")
    if config.get("compression_config") and not config.get("quantization_config"):
        raise ValueError("compression_config, the former name of quantization_config, is not supported")


def describe_formats(stated: Stated) -> StoredFormats:
    if not stated:
        return StoredFormats()
    try:
        formats = msgspec.convert(without_nulls(stated), _method_of(stated)).describe()
    except msgspec.ValidationError as error:
        raise ValueError(f"quantization_config is not supported: {error}") from error
    # A pattern that does not name the embedding, such as `.*`, is meant for linear layers.
    naming = StoredFormats(rules=tuple(rule for rule in formats.rules if "embed" in rule.pattern))
    if naming.of(f"{NESTED_ROOT}.embed_tokens") != Plain():
        raise ValueError("quantization_config's quantised embedding is not supported")
    return formats


def without_nulls(stated: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stated.items() if value is not None}


def known_keys(stated: Stated) -> tuple[str, ...]:
    method = _method_of(stated) if stated else Method
    return "quant_method", "version", *method.__struct_fields__, *method.harmless


def may_be_modelopts(stated: Stated) -> bool:
    """Otherwise ModelOpt's own file is left from the checkpoint that another quantiser started from."""
    return _name_of(stated or {}) in (None, "modelopt", "fp8")


def _name_of(stated: dict[str, Any]) -> str | None:
    name = str(stated.get("quant_method") or ("modelopt" if "quant_algo" in stated else "")).lower()
    return next((known for known in ("modelopt", "auto-round") if known in name), name or None)


def _method_of(stated: dict[str, Any]) -> type[Method]:
    require("quantization_config.quant_method", name := _name_of(stated), *METHODS)
    return METHODS[str(name)]
