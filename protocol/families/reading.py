"""Choosing a config's family, and noting the keys that it does not read."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.decoders import DECODERS
from tf_actor.protocol.families.deepseek.resaved import as_published
from tf_actor.protocol.families.idefics3 import Encoder, Idefics3
from tf_actor.protocol.families.quantization import HARMLESS_KEYS, Quantization, refuse_foreign_formats
from tf_actor.protocol.families.spec import ModelSpec

MODELOPT_CONFIG = "hf_quant_config.json"

# Training, bookkeeping, and defaults for transformers' own `generate`.
_HARMLESS_KEY = re.compile(
    r"_.*|.*_token_id|.*_dropout|.*_version|output_.*|return_dict.*|model_type|architectures|auto_map|use_cache"
    r"|initializer_range|pretraining_tp|router_aux_loss_coef|initial_context_length|is_llama_config"
    r"|transformers\.js_config|id2label|label2id|temperature|top_[kp]|typical_p|.*_penalty|max_length|num_beam.*"
    r"|num_return_sequences|dtype|torch_dtype|unsloth_fixed"
    r"|num_nextn_predict_layers|dspark_.*"  # DeepSeek's draft layers, which are not loaded
)
# What Idefics3's training code left in its configs, and transformers does not read either.
_IDEFICS3_LEFTOVERS = (
    *("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha"),
    *("use_base_siglip", "size", "max_image_size"),
)


def read_config(path: Path) -> ModelSpec:
    """Older releases of ModelOpt describe their format only in a file beside it."""
    with _blaming(path):
        spec = describe(_read(path))
    if (beside := path.with_name(MODELOPT_CONFIG)).exists():
        with _blaming(beside):
            refuse_foreign_formats({"quantization_config": _read(beside).get("quantization")})
    return spec


def _read(path: Path) -> dict[str, Any]:
    return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OperatorError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, msgspec.MsgspecError) as error:
        raise OperatorError(f"{path}: {error}.") from error


def describe(config: dict[str, Any]) -> ModelSpec:
    model_type = config.get("model_type")
    if model_type == "idefics3":
        return _describe_idefics3(config)
    if not isinstance(model_type, str) or model_type not in DECODERS:
        raise ValueError(
            f"model_type {model_type!r} is not supported; these are: {', '.join(DECODERS)}, idefics3"
        )
    _require_architecture(config, "ForCausalLM")
    refuse_foreign_formats(config)
    if model_type == "deepseek_v41":
        config = _text_part(config)
    elif model_type == "deepseek_v4":
        config = as_published(config)
    shape = DECODERS[model_type]
    spec = msgspec.convert(config, shape).describe()
    nested = _unknown(
        config.get("quantization_config") or {}, (*Quantization.__struct_fields__, *HARMLESS_KEYS)
    )
    unknown_keys = (
        *_unknown(config, shape.__struct_fields__),
        *(f"quantization_config.{key}" for key in nested),
    )
    return replace(spec, unknown_keys=unknown_keys)


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    """As one flat config. The vision tower is not loaded."""
    outer = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
    return outer | msgspec.convert(config.get("text_config", {}), dict[str, Any])


def _describe_idefics3(config: dict[str, Any]) -> ModelSpec:
    _require_architecture(config, "ForConditionalGeneration")
    whole = msgspec.convert(config, Idefics3)
    decoder, vision = describe(whole.decoder_config()), whole.describe()
    if vision.image_token >= decoder.vocab_size:
        raise ValueError(f"image_token_id is {vision.image_token}, which is outside the vocabulary")
    of_encoder = _unknown(config["vision_config"], (*Encoder.__struct_fields__, *_IDEFICS3_LEFTOVERS))
    unknown_keys = (
        *_unknown(config, (*Idefics3.__struct_fields__, "vocab_size")),
        *(f"text_config.{key}" for key in decoder.unknown_keys if key not in _IDEFICS3_LEFTOVERS),
        *(f"vision_config.{key}" for key in of_encoder),
    )
    return replace(decoder, family="idefics3", vision=vision, unknown_keys=unknown_keys)


def _require_architecture(config: dict[str, Any], ending: str) -> None:
    for name in msgspec.convert(config.get("architectures") or [], list[str]):
        if not name.endswith(ending):
            raise ValueError(f"the architecture {name!r} is not supported: it does not generate text")


def _unknown(config: dict[str, Any], known: Collection[str]) -> tuple[str, ...]:
    return tuple(
        key
        for key, value in config.items()
        if value and key not in known and not _HARMLESS_KEY.fullmatch(key)
    )
