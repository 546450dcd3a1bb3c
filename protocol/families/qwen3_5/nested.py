"""Qwen3.5's configs as they are published, with the decoder beside an image encoder."""

from typing import Annotated, Any

from msgspec import Meta

from tf_actor.protocol.families.config import Nested
from tf_actor.protocol.families.qwen3_5.config import Qwen35MoeText, Qwen35Text
from tf_actor.protocol.families.qwen3_5.vision_config import with_tower
from tf_actor.protocol.families.spec import ModelSpec


class Qwen35(Nested, kw_only=True):
    decoder = Qwen35Text

    vision_config: dict[str, Any] | None = None
    image_token_id: Annotated[int, Meta(ge=0)] = 248_056
    language_model_only: bool = False

    def describe(self) -> ModelSpec:
        tower = None if self.language_model_only else self.vision_config
        return with_tower(super().describe(), tower, self.image_token_id)


class Qwen35Moe(Qwen35, kw_only=True):
    decoder = Qwen35MoeText
