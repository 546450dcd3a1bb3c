"""NVIDIA's ModelOpt, which writes its settings in config.json, in a file beside it, or in both."""

from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.families.fields import require
from tf_actor.protocol.families.formats import (
    MXFP8,
    NVFP4_GROUP,
    Format,
    Fp8,
    Nvfp4,
    Plain,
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
        usual = Plain() if self.quant_algo == _MIXED else _format(self.quant_algo, self.group_size)
        excluded = left_plain([*(self.ignore or ()), *(self.exclude_modules or ())])
        formats = self.applied_to(StoredFormats(usual, usual, usual))
        return replace(formats, rules=(*excluded, *formats.rules))

    def applied_to(self, formats: StoredFormats) -> StoredFormats:
        """Give the experts, or the layers that it lists, their own formats."""
        if self.quantized_layers:
            own = {
                name: _format(each.quant_algo, each.group_size)
                for name, each in self.quantized_layers.items()
            }
            return replace(formats, rules=(*named(own), *formats.rules))
        if self.moe_quant_algo:
            return replace(formats, routed_experts=_format(self.moe_quant_algo, self.group_size))
        if self.quant_algo == _MIXED:
            raise ValueError(f"ModelOpt's {_MIXED} without quantized_layers is not supported")
        return formats


def _format(algorithm: str | None, group: int | None) -> Format:
    if (format := _ALGORITHMS.get(algorithm and algorithm.upper())) is None:
        raise ValueError(f"ModelOpt's quantisation {algorithm!r} is not supported")
    if format == Nvfp4():
        require("NVFP4's group_size", group, None, NVFP4_GROUP)
    return format
