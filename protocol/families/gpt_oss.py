"""The config of gpt-oss."""

from typing import ClassVar

from msgspec.structs import replace

from tf_actor.protocol.families.fields import Amount, Count, Epsilon, ExpertCount, require
from tf_actor.protocol.families.llama import LayerTypes, Llama, with_window
from tf_actor.protocol.families.rope import Rope
from tf_actor.protocol.families.spec import Experts, ModelSpec


class GptOss(Llama, kw_only=True):
    stacks_experts: ClassVar[bool] = True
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
    layer_types: LayerTypes | None = None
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
        spec = replace(super().describe(), sinks=True, experts=experts)
        return with_window(spec, self.sliding_window, self.layer_types, every[::2])
