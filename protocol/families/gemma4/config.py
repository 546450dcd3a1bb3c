"""Gemma 4's configs: that of its decoder, and the published one around it. Defaults are transformers'."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from tf_actor.protocol.families.config import Config, Nested
from tf_actor.protocol.families.fields import Amount, Count, Epsilon, ExpertCount, LayerCount, require
from tf_actor.protocol.families.formats import NESTED_ROOT
from tf_actor.protocol.families.gemma4.shape import Gemma4Spec, HeadShape
from tf_actor.protocol.families.llama import LayerTypes, check_heads, refuse_stacked_mxfp4, with_window
from tf_actor.protocol.families.quantization.registry import describe_formats
from tf_actor.protocol.families.rope import ProportionalScaling, Rope
from tf_actor.protocol.families.spec import MAX_CONTEXT, MAX_VOCABULARY, Experts, ModelSpec

_GLOBAL_EVERY = 6
_ROPES = {
    "sliding_attention": Rope(rope_theta=1e4),
    "full_attention": Rope("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class _Overrides(Struct, frozen=True, forbid_unknown_fields=True):
    """What differs in one layer."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Text(Config, kw_only=True):
    vocab_size: Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)] = 262_144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    per_layer_config: dict[Annotated[str, Meta(pattern="^[0-9]{1,9}$")], _Overrides] | None = None
    """transformers saves this in place of the next two, which the published configs have."""
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Count = 131_072
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = True
    rope_parameters: dict[str, Rope] | None = None
    attention_bias: bool = False
    sliding_window: Count = 512
    layer_types: LayerTypes | None = None
    final_logit_softcapping: Amount | None = None
    use_bidirectional_attention: str | None = None
    is_causal: bool = True
    vocab_size_per_layer_input: Annotated[int, Meta(ge=0)] = 262_144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = 256
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def describe(self) -> ModelSpec:
        require("hidden_activation", self.hidden_activation, "gelu_pytorch_tanh")
        require("use_bidirectional_attention", self.use_bidirectional_attention, None, "vision")
        require("is_causal", self.is_causal, True)
        refuse_stacked_mxfp4(self.quantization_config)
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("a vocab_size_per_layer_input below vocab_size is not supported")
        types = self._layer_types()
        heads = {kind: self._heads(kind, types) for kind in set(types)}
        spec = Gemma4Spec(
            root=NESTED_ROOT,
            vocab_size=self.vocab_size,
            context=min(self.max_position_embeddings, MAX_CONTEXT),
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            query_heads=self.num_attention_heads,
            **asdict(heads.get("sliding_attention", heads["full_attention"])),
            norm_eps=self.rms_norm_eps,
            attention_bias=self.attention_bias,
            tied_embeddings=self.tie_word_embeddings,
            experts=self._experts(),
            formats=describe_formats(self.quantization_config),
            global_heads=heads["full_attention"],
            keys_are_values=self.attention_k_eq_v,
            storing_layers=self._storing_layers(types),
            doubles_mlp=self.use_double_wide_mlp,
            layer_input_width=self.hidden_size_per_layer_input or 0,
            layer_input_tokens=self.vocab_size_per_layer_input,
            logit_cap=self.final_logit_softcapping,
        )
        return with_window(spec, self.sliding_window, types, by_default=range(0))

    def _layer_types(self) -> LayerTypes:
        """transformers makes the last layer global, whatever the config says."""
        types: LayerTypes = self.layer_types or [
            "sliding_attention" if (layer + 1) % _GLOBAL_EVERY else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]
        return [*types[:-1], "full_attention"]

    def _heads(self, kind: str, types: LayerTypes) -> HeadShape:
        layers = [layer for layer, each in enumerate(types) if each == kind]
        shapes = {
            (own.num_key_value_heads or self.num_key_value_heads, own.head_dim or self.head_dim)
            for own in (self._overrides(layer, kind) for layer in layers)
        }
        if len(shapes) > 1:
            raise ValueError(f"a per_layer_config in which the layers of {kind} differ is not supported")
        [(key_heads, head_width)] = shapes
        check_heads(self.num_attention_heads, key_heads, head_width)
        return HeadShape(key_heads, head_width, *self._rope(kind))

    def _overrides(self, layer: int, kind: str) -> _Overrides:
        if self.per_layer_config is not None:
            return next((own for at, own in self.per_layer_config.items() if int(at) == layer), _Overrides())
        if kind == "sliding_attention":
            return _Overrides()
        return _Overrides(
            self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
        )

    def _rope(self, kind: str) -> tuple[float, ProportionalScaling | None]:
        rope, key = (self.rope_parameters or _ROPES).get(kind), f"rope_parameters.{kind}"
        if not (rope and rope.rope_theta):
            raise ValueError(f"{key} has no rope_theta")
        require(f"{key}.rope_type", rope_type := rope.rope_type or rope.type, "default", "proportional")
        if rope_type == "default":
            require(f"{key}.partial_rotary_factor", rope.partial_rotary_factor, 1)
            return rope.rope_theta, None
        if not 0 <= rope.partial_rotary_factor <= 1:
            raise ValueError(f"{key}.partial_rotary_factor must be from 0 to 1")
        return rope.rope_theta, ProportionalScaling(rope.factor or 1, rope.partial_rotary_factor)

    def _storing_layers(self, types: LayerTypes) -> int:
        count = max(0, self.num_hidden_layers - self.num_kv_shared_layers)
        if set(types[:count]) != set(types):
            raise ValueError("num_kv_shared_layers leaves a kind of layer with no keys and values to share")
        return count

    def _experts(self) -> Experts | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        if self.top_k_experts > self.num_experts:
            raise ValueError(f"top_k_experts is {self.top_k_experts}, but num_experts is {self.num_experts}")
        every = tuple(range(self.num_hidden_layers))
        return Experts(self.num_experts, self.top_k_experts, self.moe_intermediate_size, every)


class Gemma4(Nested, kw_only=True):
    """The towers for images and sound are left out."""

    decoder: ClassVar[type[Config]] = Gemma4Text

    vision_config: Any = None
    audio_config: Any = None
    vision_soft_tokens_per_image: Any = None
    eoa_token_index: Any = None


class Gemma4UnifiedText(Gemma4Text, kw_only=True):
    """The 12B has a `model_type` of its own. Its decoder never has experts or per-layer inputs."""

    max_position_embeddings: Count = 262_144
    sliding_window: Count = 1024
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = 0

    def describe(self) -> ModelSpec:
        require("hidden_size_per_layer_input", self.hidden_size_per_layer_input, 0, None)
        require("enable_moe_block", self.enable_moe_block, False)
        return super().describe()


class Gemma4Unified(Gemma4, kw_only=True):
    decoder: ClassVar[type[Config]] = Gemma4UnifiedText
