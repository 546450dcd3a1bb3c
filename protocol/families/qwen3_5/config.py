"""The configs of Qwen3.5's decoders, dense and with experts."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tf_actor.protocol.families.delta import MOST_TAPS, WIDEST_HEAD, DeltaHeads
from tf_actor.protocol.families.drafting import Drafting
from tf_actor.protocol.families.fields import Count, ExpertCount, LayerCount, require
from tf_actor.protocol.families.formats import NESTED_ROOT
from tf_actor.protocol.families.llama import Llama
from tf_actor.protocol.families.qwen3_5.shape import AXES, Qwen35Spec
from tf_actor.protocol.families.spec import MAX_VOCABULARY, Experts, ModelSpec

_OWN_ROPE_KEYS = {
    "partial_rotary_factor": "rotated_share",
    "mrope_section": "mrope_section",
    "mrope_interleaved": "mrope_interleaved",
}
_Section = Annotated[int, Meta(ge=0)]
_HeadWidth = Annotated[int, Meta(ge=1, le=WIDEST_HEAD)]


class Qwen35Text(Llama, kw_only=True):
    vocab_size: Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)] = 248_320
    hidden_size: Count = 4096
    intermediate_size: Count = 12_288
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32_768
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=1, le=MOST_TAPS)] = 4
    linear_key_head_dim: _HeadWidth = 128
    linear_value_head_dim: _HeadWidth = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    rotated_share: float = 0.25
    mrope_section: tuple[_Section, _Section, _Section] = (11, 11, 10)
    mrope_interleaved: bool = True
    attn_output_gate: bool = True
    output_gate_type: str | None = None
    mlp_only_layers: list[int] | None = None
    mamba_ssm_dtype: str | None = None
    """The state is float32 whatever this allows."""
    mtp_num_hidden_layers: int | None = None
    mtp_use_dedicated_embeddings: bool | None = None

    @classmethod
    def flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Take the keys that only this family's rotation has out of the rope's, where they prevail."""
        flat = dict(config)
        if (share := flat.pop("partial_rotary_factor", None)) is not None:
            flat["rotated_share"] = share
        for name in "rope_parameters", "rope_scaling":
            rope = dict(msgspec.convert(flat.get(name) or {}, dict[str, Any]))
            flat |= {own: rope.pop(key) for key, own in _OWN_ROPE_KEYS.items() if key in rope}
            flat[name] = rope
        return flat

    def describe(self) -> ModelSpec:
        require("attn_output_gate", self.attn_output_gate, True)
        require("output_gate_type", self.output_gate_type, None, "swish", "silu")
        require("mrope_interleaved", self.mrope_interleaved, True)
        has_mtp = self.mtp_num_hidden_layers and not self.mtp_use_dedicated_embeddings
        drafting = Drafting((self.num_hidden_layers - 1,), self.hidden_size) if has_mtp else None
        spec = replace(super().describe(), root=NESTED_ROOT, head_norms=True, drafting=drafting)
        return Qwen35Spec.extending(
            spec,
            delta=self._delta_heads(),
            recurrent_layers=self._recurrent_layers(),
            rotary_axes=self._rotary_axes(spec.head_width),
        )

    def _delta_heads(self) -> DeltaHeads:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return DeltaHeads(
            keys, values, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        )

    def _recurrent_layers(self) -> tuple[int, ...]:
        count, types = self.num_hidden_layers, self.layer_types
        if types is None:
            layers = tuple(layer for layer in range(count) if (layer + 1) % self.full_attention_interval)
        elif len(types) == count:
            layers = tuple(layer for layer, kind in enumerate(types) if kind == "linear_attention")
        else:
            raise ValueError(f"layer_types names {len(types)} layers, but there are {count}")
        if len(layers) == count:
            raise ValueError("layer_types without a full_attention layer is not supported")
        return layers

    def _rotary_axes(self, head_width: int) -> tuple[int, ...]:
        """The pairs take the axes in turn. Once an axis has had its section, time takes its turns."""
        if not 0 <= self.rotated_share <= 1:
            raise ValueError("partial_rotary_factor must be from 0 to 1")
        width = int(head_width * self.rotated_share)
        if width % 2 or not width:
            raise ValueError(
                f"partial_rotary_factor would rotate {width} of a head's {head_width} columns, in pairs"
            )
        turns = (divmod(pair, AXES) for pair in range(width // 2))
        return tuple(axis if turn < self.mrope_section[axis] else 0 for turn, axis in turns)


class Qwen35MoeText(Qwen35Text, kw_only=True):
    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Count | None = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    def describe(self) -> ModelSpec:
        require("mlp_only_layers", self.mlp_only_layers, None, [])
        require("norm_topk_prob", self.norm_topk_prob, True)
        every = tuple(range(self.num_hidden_layers))
        experts = Experts(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, every)
        return replace(
            super().describe(), intermediate_size=self.shared_expert_intermediate_size, experts=experts
        )
