"""What every family's config does: it becomes a `ModelSpec`, and notes the keys that it does not read."""

import re
from collections.abc import Collection
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.families.formats import NESTED_ROOT
from tf_actor.protocol.families.quantization.registry import (
    Stated,
    known_keys,
    refuse_foreign_formats,
    without_nulls,
)
from tf_actor.protocol.families.spec import ModelSpec

# These are for training, for bookkeeping, or for transformers' own `generate`.
_HARMLESS_KEY = re.compile(
    r"_.*|.*_token_id|.*_dropout|.*_version|output_.*|return_dict.*|model_type|architectures|auto_map|use_cache"
    r"|initializer_range|pretraining_tp|router_aux_loss_coef|initial_context_length|is_llama_config"
    r"|transformers\.js_config|id2label|label2id|temperature|top_[kp]|typical_p|.*_penalty|max_length|num_beam.*"
    r"|num_return_sequences|dtype|torch_dtype|unsloth_fixed"
    r"|num_nextn_predict_layers|dspark_.*"  # Draft layers cannot change a token.
)


class Config(Struct, kw_only=True):
    """A subclass's fields are the keys that affect inference, with transformers' defaults."""

    quantization_config: Stated = None

    @classmethod
    def read(cls, config: dict[str, Any]) -> ModelSpec:
        """Raises ValueError or MsgspecError for a config.json that cannot be served."""
        require_architecture(config, "ForCausalLM")
        refuse_foreign_formats(config)
        config = cls.flatten(config)
        spec = msgspec.convert(config, cls).describe()
        stated = config.get("quantization_config") or {}
        nested = (f"quantization_config.{key}" for key in unknown_keys(stated, known_keys(stated)))
        return replace(spec, unknown_keys=(*unknown_keys(config, cls.__struct_fields__), *nested))

    @classmethod
    def flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Put a config that is nested, or has other names, into the form of the fields."""
        return config

    def describe(self) -> ModelSpec:
        raise NotImplementedError


class Nested(Config, kw_only=True):
    """A larger model, whose `text_config` describes its decoder. A subclass declares the other keys."""

    decoder: ClassVar[type[Config]]

    text_config: dict[str, Any]
    tie_word_embeddings: bool | None = None

    @classmethod
    def read(cls, config: dict[str, Any]) -> ModelSpec:
        require_architecture(config, "ForConditionalGeneration", "ForCausalLM")
        refuse_foreign_formats(config)
        spec = msgspec.convert(config, cls).describe()
        return replace(spec, unknown_keys=(*unknown_keys(config, cls.__struct_fields__), *spec.unknown_keys))

    def describe(self) -> ModelSpec:
        outer = {
            "tie_word_embeddings": self.tie_word_embeddings,
            "quantization_config": self.quantization_config,
        }
        spec = self.decoder.read(self.text_config | without_nulls(outer) | {"architectures": None})
        unknown = (f"text_config.{key}" if key in self.text_config else key for key in spec.unknown_keys)
        return replace(spec, root=NESTED_ROOT, unknown_keys=tuple(unknown))


def require_architecture(config: dict[str, Any], *endings: str) -> None:
    for name in msgspec.convert(config.get("architectures") or [], list[str]):
        if not name.endswith(endings):
            raise ValueError(f"the architecture {name!r} is not supported: it does not generate text")


def unknown_keys(config: dict[str, Any], known: Collection[str]) -> tuple[str, ...]:
    return tuple(
        key
        for key, value in config.items()
        if value and key not in known and not _HARMLESS_KEY.fullmatch(key)
    )
