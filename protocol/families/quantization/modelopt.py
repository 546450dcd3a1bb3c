"""NVIDIA's ModelOpt, which writes its settings in config.json, in a file beside it, or in both."""

from typing import Any, ClassVar

from msgspec import Struct

from tf_actor.protocol.families.fields import require
from tf_actor.protocol.families.formats import (
    MXFP8,
    NVFP4_GROUP,
    Format,
    Fp8,
    Nvfp4,
    Plain,
    Rule,
    StoredFormats,
)
from tf_actor.protocol.families.quantization.method import Method, left_plain, named

_MIXED = "MIXED_PRECISION"
# Those that differ only in how activations would be rounded store the same weights.
_ALGORITHMS: dict[str | None, Format] = {
    None: Plain(),  # only the KV cache was calibrated
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Fp8()),
    "FP8_PB_WO": Fp8((128, 128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Nvfp4()),
}


class _Scheme(Struct, kw_only=True):
    quant_algo: str | None = None
    group_size: int | None = None


class ModelOpt(Method, kw_only=True):
    harmless: ClassVar[tuple[str, ...]] = "config_groups", "producer"

    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None
    group_size: int | None = None
    quantized_layers: dict[str, _Scheme] = {}
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None

    def describe(self) -> StoredFormats:
        if not (self.quant_algo or self.kv_cache_quant_algo or self.kv_cache_scheme):
            raise ValueError("ModelOpt's config names no quant_algo, here or in hf_quant_config.json")
        return self.own_formats()

    def own_formats(self) -> StoredFormats:
        usual = Plain() if self.quant_algo == _MIXED else _format(self.quant_algo, self.group_size)
        excluded = left_plain([*(self.ignore or ()), *(self.exclude_modules or ())])
        return StoredFormats(usual, self.experts() or usual, usual, (*excluded, *self.layer_rules()))

    def experts(self) -> Format | None:
        return _format(self.moe_quant_algo, self.group_size) if self.moe_quant_algo else None

    def layer_rules(self) -> tuple[Rule, ...]:
        schemes = self.quantized_layers.items()
        return named({name: _format(each.quant_algo, each.group_size) for name, each in schemes})


def _format(algorithm: str | None, group: int | None) -> Format:
    if (format := _ALGORITHMS.get(algorithm and algorithm.upper())) is None:
        raise ValueError(f"ModelOpt's quantisation {algorithm!r} is not supported")
    if format == Nvfp4():
        require("NVFP4's group_size", group, None, NVFP4_GROUP)
    return format
