"""The config of each text family: the keys that affect inference, with transformers' defaults."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tf_actor.protocol.families.deepseek.config import DeepSeekV4, DeepSeekV41
from tf_actor.protocol.families.fields import Amount, Count, Epsilon, ExpertCount, LayerCount, require
from tf_actor.protocol.families.quantization import Quantization, describe_format
from tf_actor.protocol.families.rope import Rope, describe_scaling
from tf_actor.protocol.families.spec import MAX_CONTEXT, MAX_VOCABULARY, Experts, ModelSpec, YarnScaling

_LayerTypes = list[Literal["full_attention", "sliding_attention"]]


class Llama(Struct, kw_only=True):
    family: ClassVar[str] = "llama"
    default_rope: ClassVar[Rope] = Rope()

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
    quantization_config: Quantization | None = None

    def describe(self) -> ModelSpec:
        require("partial_rotary_factor", self.partial_rotary_factor, None, 1)
        require("rope_interleaved", self.rope_interleaved, False)
        require("is_causal", self.is_causal, True)
        require("hidden_act", self.hidden_act, "silu")
        require("mlp_bias", self.mlp_bias, False)
        stated = (rope for rope in (self.rope_scaling, self.rope_parameters) if rope and rope != Rope())
        rope, context = next(stated, self.default_rope), self.max_position_embeddings
        if original := self.original_max_position_embeddings:  # transformers prefers it to the rope's own
            rope = replace(rope, original_max_position_embeddings=original)
        scaling = describe_scaling(rope, context)
        if isinstance(
            scaling, YarnScaling
        ):  # Qwen's instructions add YaRN, and leave the stated context as it was
            context = max(context, int(scaling.factor * scaling.original_context))
        key_heads, head_width = self._heads()
        return ModelSpec(
            family=self.family,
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
            stored_format=describe_format(self.quantization_config, self.family)
            if self.quantization_config
            else None,
        )

    def _heads(self) -> tuple[int, int]:
        key_heads = self.num_key_value_heads or self.num_attention_heads
        head_width = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % key_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if head_width % 2 or not head_width:
            raise ValueError(f"head_dim is {head_width}, but must be even and positive")
        return key_heads, head_width


class Mistral(Llama, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096
    layer_types: _LayerTypes | None = None

    def describe(self) -> ModelSpec:
        require("attention_bias", self.attention_bias, False)
        every = range(self.num_hidden_layers)
        return _with_window(super().describe(), self.sliding_window, self.layer_types, every)


class _Qwen(Llama, kw_only=True):
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Annotated[int, Meta(ge=0)] = 28
    layer_types: _LayerTypes | None = None
    use_mrope: bool = False

    def describe(self) -> ModelSpec:
        require("use_mrope", self.use_mrope, False)
        window = self.sliding_window if self.use_sliding_window else None
        return _with_window(super().describe(), window, self.layer_types, self._windowed_by_default())

    def _windowed_by_default(self) -> range:
        return range(self.max_window_layers, self.num_hidden_layers)


class Qwen2(_Qwen, kw_only=True):
    def describe(self) -> ModelSpec:
        return replace(super().describe(), attention_bias=True, unbiased_output=True)


class Qwen3(_Qwen, kw_only=True):
    head_dim: Count | None = 128

    def describe(self) -> ModelSpec:
        return replace(super().describe(), head_norms=True)


class Qwen3Moe(_Qwen, kw_only=True):
    family: ClassVar[str] = "qwen3_moe"

    num_key_value_heads: Count | None = 4
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def describe(self) -> ModelSpec:
        sparse = range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step)
        layers = tuple(layer for layer in sparse if layer not in (self.mlp_only_layers or ()))
        count, chosen = self.num_local_experts or self.num_experts, self.num_experts_per_tok
        experts = Experts(
            count, chosen, self.moe_intermediate_size, layers, among_all=not self.norm_topk_prob
        )
        return replace(super().describe(), head_norms=True, experts=_checked(experts))

    def _windowed_by_default(self) -> range:
        return range(self.num_hidden_layers)


class GptOss(Llama, kw_only=True):
    family: ClassVar[str] = "gpt_oss"
    default_rope: ClassVar[Rope] = Rope(
        "yarn", factor=32, original_max_position_embeddings=4096, truncate=False
    )

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131_072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Amount = 150_000.0
    attention_bias: bool = True
    sliding_window: Count | None = 128
    layer_types: _LayerTypes | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Count = 4
    experts_per_token: Count | None = None
    swiglu_alpha: Amount = 1.702
    swiglu_limit: Amount = 7.0

    def describe(self) -> ModelSpec:
        require("experts_per_token", self.experts_per_token, None, self.num_experts_per_tok)
        every = range(self.num_hidden_layers)
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        experts = Experts(*sizes, tuple(every), biased=True, clamp=(self.swiglu_alpha, self.swiglu_limit))
        spec = replace(super().describe(), sinks=True, experts=_checked(experts))
        return _with_window(spec, self.sliding_window, self.layer_types, every[::2])


DECODERS: dict[str, type[Llama | DeepSeekV4]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gpt_oss": GptOss,
    "deepseek_v4": DeepSeekV4,
    "deepseek_v41": DeepSeekV41,
}
"""By `model_type`."""


def _with_window(
    spec: ModelSpec, window: int | None, types: _LayerTypes | None, by_default: range
) -> ModelSpec:
    if types is not None and len(types) != spec.layers:
        raise ValueError(f"layer_types names {len(types)} layers, but there are {spec.layers}")
    named = tuple(layer for layer, kind in enumerate(types or ()) if kind == "sliding_attention")
    if window is None:
        if named:
            raise ValueError("layer_types has sliding layers, but no sliding_window is in use")
        return spec
    return replace(spec, window=window, windowed_layers=tuple(by_default) if types is None else named)


def _checked(experts: Experts) -> Experts:
    if experts.chosen > experts.count:
        raise ValueError(
            f"num_experts_per_tok is {experts.chosen}, but there are only {experts.count} experts"
        )
    return experts
