"""compressed-tensors, which llm-compressor writes. Each of its `config_groups` gives some layers a scheme."""

from typing import Any

from msgspec import Struct

from tf_actor.protocol.families.fields import Count, require
from tf_actor.protocol.families.formats import (
    MX_GROUP,
    NVFP4_GROUP,
    Format,
    Fp8,
    Grouped,
    Mxfp4,
    Nvfp4,
    Plain,
    Rule,
    StoredFormats,
)
from tf_actor.protocol.families.quantization.method import Method, checked_group, matching, named

_KEY = "quantization_config"
_PATTERN = "re:"
_LAYOUTS = (
    *(None, "mixed-precision", "naive-quantized", "float-quantized", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None

    def describe(self) -> Format:
        require(f"{_KEY}'s type", self.type.lower(), "int", "float")
        require(f"{_KEY}'s num_bits", self.num_bits, 4, 8)
        is_reordered = str(self.actorder).lower() in ("true", "group", "dynamic")
        if self.type.lower() == "int":
            require(f"{_KEY}'s strategy for integers", self.strategy, None, "tensor", "channel", "group")
            group = checked_group(self.group_size)
            return Grouped("compressed-tensors", self.num_bits, group, self.symmetric, is_reordered)
        require(f"{_KEY}'s actorder for floats", self.actorder if is_reordered else None, None)
        require(f"{_KEY}'s symmetric for floats", self.symmetric, True)
        if self.num_bits == 4:
            require(f"{_KEY}'s group_size for FP4", self.group_size, NVFP4_GROUP, MX_GROUP)
            return Nvfp4() if self.group_size == NVFP4_GROUP else Mxfp4()
        require(f"{_KEY}'s strategy for FP8", self.strategy, None, "tensor", "channel", "group", "block")
        outputs, inputs = self.block_structure or (1, self.group_size)
        return Fp8((outputs, group) if (group := checked_group(inputs)) else None)


class _Group(Struct):
    weights: _Weights | None = None
    targets: tuple[str, ...] = ("Linear",)
    format: str | None = None


class CompressedTensors(Method, kw_only=True):
    harmless = "kv_cache_scheme", "quantization_status", "global_compression_ratio"

    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None

    def describe(self) -> StoredFormats:
        require(f"{_KEY}.transform_config", self.transform_config, None, {})
        require(f"{_KEY}.sparsity_config's format", (self.sparsity_config or {}).get("format"), None, "dense")
        formats: dict[str, Format] = {}
        for group in (self.config_groups or {}).values():
            if group.weights:  # otherwise it rounds only activations or the cache
                require(f"{_KEY}.format", group.format or self.format, *_LAYOUTS)
                formats |= dict.fromkeys(group.targets, group.weights.describe())
        if "Embedding" in formats:
            raise ValueError(f"{_KEY}'s target 'Embedding' is not supported")
        usual = formats.pop("Linear", Plain())
        ignored = _rules(dict.fromkeys(self.ignore or (), Plain()))
        return StoredFormats(usual, usual, usual, (*ignored, *_rules(formats)))


def _rules(formats: dict[str, Format]) -> tuple[Rule, ...]:
    """A layer's own name counts before a pattern."""
    names = {target: format for target, format in formats.items() if not target.startswith(_PATTERN)}
    patterns = (target for target in formats if target not in names)
    return *named(names), *(matching(each.removeprefix(_PATTERN), formats[each]) for each in patterns)
