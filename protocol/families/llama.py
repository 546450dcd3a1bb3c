"""The configs of Llama and Mistral. Most other families subclass Llama's."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from tf_actor.protocol.families.config import Config
from tf_actor.protocol.families.fields import Amount, Count, Epsilon, LayerCount, require
from tf_actor.protocol.families.quantization.registry import Stated, describe_formats
from tf_actor.protocol.families.rope import Rope, YarnScaling, describe_scaling
from tf_actor.protocol.families.spec import MAX_CONTEXT, MAX_VOCABULARY, ModelSpec

LayerTypes = list[Literal["full_attention", "sliding_attention"]]


class Llama(Config, kw_only=True):
    default_rope: ClassVar[Rope] = Rope()
    stacks_experts: ClassVar[bool] = False
    """The method `mxfp4` is only for such a family."""

    vocab_size: Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Epsilon = 1e-6
    rope_theta: Amount = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    original_max_position_embeddings: Count | None = None
    rope_interleaved: bool = False
    is_causal: bool = True
    partial_rotary_factor: float | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def describe(self) -> ModelSpec:
        require("partial_rotary_factor", self.partial_rotary_factor, None, 1)
        require("rope_interleaved", self.rope_interleaved, False)
        require("is_causal", self.is_causal, True)
        require("hidden_act", self.hidden_act, "silu")
        require("mlp_bias", self.mlp_bias, False)
        if not self.stacks_experts:
            refuse_stacked_mxfp4(self.quantization_config)
        stated = (rope for rope in (self.rope_scaling, self.rope_parameters) if rope and rope != Rope())
        rope, context = next(stated, self.default_rope), self.max_position_embeddings
        if original := self.original_max_position_embeddings:  # transformers prefers it to the rope's own
            rope = replace(rope, original_max_position_embeddings=original)
        scaling = describe_scaling(rope, context)
        if isinstance(scaling, YarnScaling):
            # Qwen's instructions add YaRN, and leave the stated context as it was.
            context = max(context, int(scaling.factor * scaling.original_context))
        key_heads, head_width = self._heads()
        return ModelSpec(
            vocab_size=self.vocab_size,
            context=min(context, MAX_CONTEXT),
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            query_heads=self.num_attention_heads,
            key_heads=key_heads,
            head_width=head_width,
            norm_eps=self.rms_norm_eps,
            rope_theta=rope.rope_theta or self.rope_theta,
            attention_bias=self.attention_bias,
            tied_embeddings=self.tie_word_embeddings,
            rope_scaling=scaling,
            formats=describe_formats(self.quantization_config),
        )

    def _heads(self) -> tuple[int, int]:
        key_heads = self.num_key_value_heads or self.num_attention_heads
        head_width = self.head_dim or self.hidden_size // self.num_attention_heads
        check_heads(self.num_attention_heads, key_heads, head_width)
        return key_heads, head_width


class Mistral(Llama, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096
    layer_types: LayerTypes | None = None

    def describe(self) -> ModelSpec:
        require("attention_bias", self.attention_bias, False)
        every = range(self.num_hidden_layers)
        return with_window(super().describe(), self.sliding_window, self.layer_types, every)


def check_heads(query_heads: int, key_heads: int, head_width: int) -> None:
    if query_heads % key_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if head_width % 2 or not head_width:
        raise ValueError(f"head_dim is {head_width}, but must be even and positive")


def refuse_stacked_mxfp4(stated: Stated) -> None:
    if (stated or {}).get("quant_method") == "mxfp4":
        raise ValueError("quantization_config.quant_method = 'mxfp4' is not supported for this family")


def with_window(
    spec: ModelSpec, window: int | None, types: LayerTypes | None, by_default: range
) -> ModelSpec:
    """The layers that `types` calls sliding get the window. Without `types`, those `by_default` do."""
    if types is not None and len(types) != spec.layers:
        raise ValueError(f"layer_types names {len(types)} layers, but there are {spec.layers}")
    named = tuple(layer for layer, kind in enumerate(types or ()) if kind == "sliding_attention")
    if window is None:
        if named:
            raise ValueError("layer_types has sliding layers, but no sliding_window is in use")
        return spec
    return replace(spec, window=window, windowed_layers=tuple(by_default) if types is None else named)
