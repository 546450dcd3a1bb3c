"""Qwen3.5's configs as they are published, with the decoder beside an image encoder."""

from typing import Any

from tf_actor.protocol.families.config import Nested
from tf_actor.protocol.families.qwen3_5.config import Qwen35MoeText, Qwen35Text


class Qwen35(Nested, kw_only=True):
    decoder = Qwen35Text

    vision_config: dict[str, Any] | None = None


class Qwen35Moe(Qwen35, kw_only=True):
    decoder = Qwen35MoeText
