"""The config of Idefics3, which SmolVLM is: an image encoder beside a Llama. Defaults are transformers'."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tf_actor.protocol.families.config import Config, require_architecture, unknown_keys
from tf_actor.protocol.families.fields import Count, require
from tf_actor.protocol.families.llama import Llama
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.vision.tiled import TiledVision

_MAX_LAYERS = 256
_MAX_TILE_SIZE = 2048
# Its training code left these in the configs, and transformers does not read them either.
_LEFTOVERS = (
    *("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha"),
    *("use_base_siglip", "size", "max_image_size"),
)


class Encoder(Struct, kw_only=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Annotated[int, Meta(ge=1, le=_MAX_LAYERS)] = 12
    num_attention_heads: Count = 16
    num_channels: int = 3
    image_size: Annotated[int, Meta(ge=1, le=_MAX_TILE_SIZE)] = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6


class Idefics3(Config, kw_only=True):
    text_config: dict[str, Any]
    vision_config: Encoder
    image_token_id: Annotated[int, Meta(ge=0)] = 128_257
    scale_factor: Count = 2
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, config: dict[str, Any]) -> ModelSpec:
        require_architecture(config, "ForConditionalGeneration")
        whole = msgspec.convert(config, cls)
        spec = whole.describe()
        of_encoder = unknown_keys(config["vision_config"], (*Encoder.__struct_fields__, *_LEFTOVERS))
        unknown = (
            *unknown_keys(config, (*cls.__struct_fields__, "vocab_size")),
            *(f"text_config.{key}" for key in spec.unknown_keys if key not in _LEFTOVERS),
            *(f"vision_config.{key}" for key in of_encoder),
        )
        return replace(spec, unknown_keys=unknown)

    def describe(self) -> ModelSpec:
        decoder, vision = Llama.read(self._decoder_config()), self._vision()
        if vision.image_token >= decoder.vocab_size:
            raise ValueError(f"image_token_id is {vision.image_token}, which is outside the vocabulary")
        return replace(decoder, root="model.text_model", vision=vision)

    def _decoder_config(self) -> dict[str, Any]:
        require("text_config.model_type", self.text_config.get("model_type"), "llama", None)
        for key in "use_resampler", "qk_layer_norms":
            require(f"text_config.{key}", self.text_config.get(key), None, False)
        outer = {key: getattr(self, key) for key in ("tie_word_embeddings", "quantization_config")}
        return self.text_config | outer | {"architectures": None}

    def _vision(self) -> TiledVision:
        encoder = self.vision_config
        require("vision_config.num_channels", encoder.num_channels, 3)
        require("vision_config.hidden_act", encoder.hidden_act, "gelu_pytorch_tanh")
        if encoder.hidden_size % (2 * encoder.num_attention_heads):
            raise ValueError("vision_config.hidden_size does not give each head an even width")
        side = encoder.image_size // encoder.patch_size
        if side % self.scale_factor or not side:
            raise ValueError(f"scale_factor does not divide the {side} patches along an image's side")
        return TiledVision(
            layers=encoder.num_hidden_layers,
            hidden_size=encoder.hidden_size,
            intermediate_size=encoder.intermediate_size,
            heads=encoder.num_attention_heads,
            tile_size=encoder.image_size,
            patch_size=encoder.patch_size,
            merged=self.scale_factor,
            norm_eps=encoder.layer_norm_eps,
            image_token=self.image_token_id,
        )
