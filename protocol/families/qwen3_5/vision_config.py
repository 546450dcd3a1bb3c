"""The `vision_config` of Qwen3.5. Defaults are transformers'."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tf_actor.protocol.families.config import unknown_keys
from tf_actor.protocol.families.fields import Amount, Count, require
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.vision.declaration import CHANNELS
from tf_actor.protocol.families.vision.native import NativeVision

_NORM_EPS = 1e-6

_Small = Annotated[int, Meta(ge=1, le=256)]


class _Rope(Struct, frozen=True):
    rope_type: str = "axial"
    rope_theta: Amount = 10_000.0


class _Tower(Struct, kw_only=True):
    depth: _Small = 27
    hidden_size: Count = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    in_channels: int = CHANNELS
    patch_size: _Small = 16
    spatial_merge_size: Annotated[int, Meta(ge=1, le=8)] = 2
    temporal_patch_size: _Small = 2
    out_hidden_size: Count = 3584
    num_position_embeddings: Count = 2304
    rope_parameters: _Rope | None = None

    def __post_init__(self) -> None:
        require("in_channels", self.in_channels, CHANNELS)
        require("hidden_act", self.hidden_act, "gelu_pytorch_tanh")
        require("rope_type", (self.rope_parameters or _Rope()).rope_type, "axial", "default")
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size does not give each head a width that four divides")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError(
                f"num_position_embeddings is {self.num_position_embeddings}, which is not a square"
            )


def with_tower(decoder: ModelSpec, config: dict[str, Any] | None, image_token: int) -> ModelSpec:
    """A model whose vocabulary lacks the image token can be shown no image, so its tower is left out."""
    if config is None or image_token >= decoder.vocab_size:
        return decoder
    try:
        tower = msgspec.convert(config, _Tower)
    except msgspec.ValidationError as error:
        raise ValueError(f"in vision_config, {error}") from error
    if tower.out_hidden_size != decoder.hidden_size:
        raise ValueError(
            f"vision_config.out_hidden_size is {tower.out_hidden_size}, but the decoder's is {decoder.hidden_size}"
        )
    vision = NativeVision(
        layers=tower.depth,
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        heads=tower.num_heads,
        patch_size=tower.patch_size,
        merged=tower.spatial_merge_size,
        norm_eps=_NORM_EPS,
        image_token=image_token,
        frames=tower.temporal_patch_size,
        table_side=math.isqrt(tower.num_position_embeddings),
        rope_theta=(tower.rope_parameters or _Rope()).rope_theta,
    )
    unknown = (f"vision_config.{key}" for key in unknown_keys(config, _Tower.__struct_fields__))
    return replace(decoder, vision=vision, unknown_keys=(*decoder.unknown_keys, *unknown))
