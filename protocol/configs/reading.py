"""Choosing a config's family, and noting the keys that it does not read."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tf_actor.protocol.configs.decoders import DECODERS
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.model import ModelSpec

# Training, bookkeeping, and defaults for transformers' own `generate`.
_HARMLESS_KEY = re.compile(
    r"_.*|.*_token_id|.*_dropout|.*_version|output_.*|return_dict.*|model_type|architectures|auto_map|use_cache"
    r"|initializer_range|pretraining_tp|router_aux_loss_coef|initial_context_length|is_llama_config"
    r"|transformers\.js_config|id2label|label2id|temperature|top_[kp]|typical_p|.*_penalty|max_length|num_beam.*"
    r"|num_return_sequences"
)


def read_config(path: Path) -> ModelSpec:
    try:
        return describe(msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any]))
    except OSError as error:
        raise OperatorError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, msgspec.MsgspecError) as error:
        raise OperatorError(f"{path}: {error}.") from error


def describe(config: dict[str, Any]) -> ModelSpec:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in DECODERS:
        raise ValueError(f"model_type {model_type!r} is not supported; these are: {', '.join(DECODERS)}")
    for name in msgspec.convert(config.get("architectures") or [], list[str]):
        if not name.endswith("ForCausalLM"):
            raise ValueError(f"the architecture {name!r} is not supported: it does not generate text")
    shape = DECODERS[model_type]
    unknown = (key for key, value in config.items() if value and key not in shape.__struct_fields__)
    unknown_keys = tuple(key for key in unknown if not _HARMLESS_KEY.fullmatch(key))
    return replace(msgspec.convert(config, shape).describe(), unknown_keys=unknown_keys)
