"""The configs of Qwen2, Qwen3 and Qwen3's mixture of experts."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from tf_actor.protocol.families.fields import Count, ExpertCount, require
from tf_actor.protocol.families.llama import LayerTypes, Llama, with_window
from tf_actor.protocol.families.spec import Experts, ModelSpec


class _Qwen(Llama, kw_only=True):
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Annotated[int, Meta(ge=0)] = 28
    layer_types: LayerTypes | None = None
    use_mrope: bool = False

    def describe(self) -> ModelSpec:
        require("use_mrope", self.use_mrope, False)
        window = self.sliding_window if self.use_sliding_window else None
        return with_window(super().describe(), window, self.layer_types, self._windowed_by_default())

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
        return replace(super().describe(), head_norms=True, experts=experts)

    def _windowed_by_default(self) -> range:
        return range(self.num_hidden_layers)
