"""AWQ, GPTQ and AutoRound, which all store grouped integers as `qweight`, `qzeros` and `scales`."""

import re
from typing import Any

from msgspec import Struct

from tf_actor.protocol.families.fields import require
from tf_actor.protocol.families.formats import Format, Grouped, Packing, Plain, StoredFormats
from tf_actor.protocol.families.quantization.method import Method, checked_group, left_plain, matching, named

_KEY = "quantization_config"
_UNQUANTISED_BITS = 16
_AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


class _Override(Struct):
    """Some layers' settings, where they differ from the whole model's."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    data_type: str | None = None


_NO_OVERRIDE = _Override()


class _Integers(Method, kw_only=True):
    harmless = (
        *(
            "meta",
            "method",
            "provider",
            "backend",
            "use_exllama",
            "disable_exllama",
            "exllama_config",
            "use_cuda_fp16",
        ),
        *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "max_input_length", "pad_token_id"),
        *("damp_percent", "static_groups", "true_sequential", "act_group_aware", "cache_block_outputs"),
        *("model_name_or_path", "model_file_base_name", "model_seqlen", "tokenizer", "dataset", "batch_size"),
        *("block_name_to_quantize", "modules_in_block_to_quantize", "module_name_preceding_first_block"),
        *("iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp"),
        *("gradient_accumulate_steps", "scale_dtype"),
        *("enable_minmax_tuning", "enable_quanted_input", "low_gpu_mem_usage", "to_quant_block_names"),
    )

    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    data_type: str = "int"
    lm_head: bool = False
    pack_dtype: str = "int32"
    adapter: Any = None
    rotation: Any = None
    rotation_config: Any = None
    spinquant_config: Any = None
    modules_to_not_convert: list[str] | None = None
    dynamic: dict[str, _Override] | None = None
    """GPTQModel's patterns. Those that start with `-:` are left out."""
    extra_config: dict[str, _Override] | None = None
    """AutoRound's names and patterns."""

    def packing(self) -> Packing:
        raise NotImplementedError

    def describe(self) -> StoredFormats:
        require(f"{_KEY}.pack_dtype", self.pack_dtype, "int32")
        for key in "adapter", "rotation", "rotation_config", "spinquant_config":
            require(f"{_KEY}.{key}", getattr(self, key), None, {})
        usual, extra = self._format(), self.extra_config or {}
        names = {name: self._format(own) for name, own in extra.items() if re.fullmatch(r"[\w.]+", name)}
        patterns = (matching(f".*{key}", self._format(own)) for key, own in extra.items() if key not in names)
        dynamic = (
            matching(re.sub("^[+-]:", "", key), Plain() if key.startswith("-:") else self._format(own))
            for key, own in (self.dynamic or {}).items()
        )
        rules = *left_plain(self.modules_to_not_convert), *named(names), *patterns, *dynamic
        return StoredFormats(usual, usual, usual if self.lm_head else Plain(), rules)

    def _format(self, own: _Override = _NO_OVERRIDE) -> Format:
        if (bits := own.bits or self.bits) >= _UNQUANTISED_BITS:
            return Plain()
        require(f"{_KEY}.data_type", own.data_type or self.data_type, "int", "int_sym", "int_asym")
        require(f"{_KEY}.bits", bits, *((4,) if self.packing() == "awq" else (4, 8)))
        group = checked_group(own.group_size or self.group_size)
        is_reordered = bool(group and (own.desc_act or self.desc_act))
        return Grouped(self.packing(), bits, group, self.sym if own.sym is None else own.sym, is_reordered)


class Awq(_Integers, kw_only=True):
    sym: bool = False
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    checkpoint_format: str = "gemm"

    def packing(self) -> Packing:
        for key in "version", "format", "checkpoint_format":
            require(f"AWQ's {key}", getattr(self, key).lower(), "gemm")
        return "awq"


class Gptq(_Integers, kw_only=True):
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False

    def packing(self) -> Packing:
        stated = (self.checkpoint_format or self.format).lower()
        require("GPTQ's checkpoint_format", "marlin" if self.is_marlin_format else stated, "gptq", "gptq_v2")
        return "gptq" if stated == "gptq" else "gptq_v2"


class AutoRound(_Integers, kw_only=True):
    packing_format: str | None = None
    backend: str = "auto"
    """Early releases name the packing here."""

    def packing(self) -> Packing:
        stated = self.packing_format or ":".join(self.backend.split(":")[:2])  # a kernel's name may follow
        require(
            f"AutoRound's {'packing_format' if self.packing_format else 'backend'}",
            stated,
            *_AUTO_ROUND_PACKINGS,
        )
        return _AUTO_ROUND_PACKINGS[stated]
