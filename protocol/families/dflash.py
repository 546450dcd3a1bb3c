"""The configs of DFlash and DSpark drafters, as their authors publish them or as `speculators` saves them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tf_actor.protocol.families.drafting import MOST_BLOCK_ROWS, Block, Drafting
from tf_actor.protocol.families.fields import Amount, Count, require
from tf_actor.protocol.families.qwen import Qwen3
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.protocol.families.state import Paged, StateGroup

FAMILY = "dflash"

_Index = Annotated[int, Meta(ge=0)]
_ARCHITECTURES = (
    "DFlashDraftModel",
    "DFlashSpeculator",
    "DSparkDraftModel",
    "DSparkSpeculator",
    "Qwen3DSparkModel",
)
_DECODER_KEYS = "transformer_layer_config", "dflash_config"
_INHERITED_ROPE_KEYS = "partial_rotary_factor", "mrope_section", "mrope_interleaved"
"""A config may have these from its target's. The drafter is trained on text, and with whole heads rotated."""
_UNSUPPORTED = {
    "use_swa": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "has_own_lm_head": False,
    "logit_scale": 1,
}
"""vLLM reads these. With another value, the drafter would load here and then guess badly."""


class DFlashSpec(ModelSpec, frozen=True, kw_only=True):
    """It has no embedding and no output head, but uses the target's."""

    causal_layers: tuple[int, ...]
    """In the others, each row of a block sees the whole block."""
    target_layers: int | None
    """It was trained for a model of so many layers, if its config says."""
    known_tokens: int
    """It can guess only so many tokens of the vocabulary."""
    embedding_scale: float
    scales_as_target: bool
    """Whether the target's own scale of its embedding applies too. It does in the authors' form alone."""
    logit_scale: float
    logit_cap: float

    @property
    def state_groups(self) -> tuple[StateGroup, ...]:
        return (Paged(tuple(range(self.layers))),)


class _DFlash(Qwen3, kw_only=True):
    mask_token_id: _Index
    target_layer_ids: list[_Index] | None = None
    aux_hidden_state_layer_ids: list[Count] | None = None
    """These count the embedding as the first."""
    num_target_layers: Count | None = None
    block_size: Annotated[int, Meta(ge=2, le=MOST_BLOCK_ROWS)] = 16
    sample_from_anchor: bool
    markov_rank: Annotated[int, Meta(ge=0, le=4096)] = 0
    markov_head_type: str = "vanilla"
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    scales_as_target: bool
    blocks_are_causal: bool | None = None
    sliding_window_non_causal: bool = False
    input_embedding_scale: Amount = 1.0
    output_multiplier: Amount = 1.0
    final_logit_softcapping: Annotated[float, Meta(ge=0)] | None = None
    conv_kernel_size: int | None = None

    def describe(self) -> DFlashSpec:
        require("markov_head_type", self.markov_head_type, "vanilla")
        require("conv_kernel_size (DFlash2)", self.conv_kernel_size, None)
        require("target_hidden_size", self.target_hidden_size, None, self.hidden_size)
        spec = super().describe()
        block = Block(self.block_size, self.mask_token_id, int(not self.sample_from_anchor), self.markov_rank)
        return DFlashSpec.extending(
            replace(spec, family=FAMILY, drafting=Drafting(self._taps(), self.hidden_size, block)),
            causal_layers=self._causal_layers(spec),
            target_layers=self.num_target_layers,
            known_tokens=self.draft_vocab_size or self.vocab_size,
            embedding_scale=self.input_embedding_scale,
            scales_as_target=self.scales_as_target,
            logit_scale=self.output_multiplier,
            logit_cap=self.final_logit_softcapping or 0.0,
        )

    def _windowed_by_default(self) -> range:
        return range(0)

    def _taps(self) -> tuple[int, ...]:
        taps = self.target_layer_ids or [index - 1 for index in self.aux_hidden_state_layer_ids or ()]
        if not taps:
            raise ValueError("target_layer_ids is missing")
        return tuple(taps)

    def _causal_layers(self, spec: ModelSpec) -> tuple[int, ...]:
        if self.blocks_are_causal is None:
            return () if self.sliding_window_non_causal else spec.windowed_layers
        return tuple(range(spec.layers)) if self.blocks_are_causal else ()


def is_block_drafter(config: dict[str, Any]) -> bool:
    return any(key in config for key in (*_DECODER_KEYS, "markov_rank"))


def describe_block_drafter(config: dict[str, Any]) -> DFlashSpec:
    """Raises ValueError or MsgspecError for one that cannot be used."""
    names = msgspec.convert(config.get("architectures") or [], list[str])
    for name in names:
        require("architectures", name, *_ARCHITECTURES)
    flat = dict(config)
    for key in _DECODER_KEYS:
        flat |= msgspec.convert(config.get(key) or {}, dict[str, Any])
    require("model_type", flat.get("model_type"), "qwen3", "llama")
    for key, usual in _UNSUPPORTED.items():
        require(key, flat.get(key), None, usual)
    for key in "rope_parameters", "rope_scaling":
        if rope := msgspec.convert(flat.get(key) or {}, dict[str, Any]):
            flat[key] = {name: value for name, value in rope.items() if name not in _INHERITED_ROPE_KEYS}
    is_causal = flat.pop("is_causal", None)
    defaults = {"sample_from_anchor": any("DSpark" in name for name in names)}
    own = {
        "blocks_are_causal": flat.get("causal") if is_causal is None else is_causal,
        "scales_as_target": "dflash_config" in config,
        "use_sliding_window": True,
        "partial_rotary_factor": None,
    }
    return msgspec.convert(defaults | flat | own, _DFlash).describe()
