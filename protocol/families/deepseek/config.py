"""The configs of DeepSeek-V4 and V4.1, in the form that DeepSeek publishes. Defaults are the Flash models'."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tf_actor.protocol.families.config import Config
from tf_actor.protocol.families.deepseek.resaved import as_published
from tf_actor.protocol.families.deepseek.shape import (
    ENGRAM_GROUP,
    OVERLAPPING_RATIO,
    RESIDUALS,
    DeepSeekSpec,
    Engram,
    Indexer,
)
from tf_actor.protocol.families.drafting import MOST_BLOCK_ROWS, Block, Drafting
from tf_actor.protocol.families.fields import Amount, Count, Epsilon, ExpertCount, LayerCount, require
from tf_actor.protocol.families.formats import StoredFormats
from tf_actor.protocol.families.quantization.registry import describe_formats, without_nulls
from tf_actor.protocol.families.rope import Rope, YarnScaling, describe_scaling
from tf_actor.protocol.families.spec import MAX_CONTEXT, MAX_VOCABULARY, Experts

_Index = Annotated[int, Meta(ge=0)]
_Few = Annotated[int, Meta(ge=1, le=256)]
_Many = Annotated[int, Meta(ge=1, le=1 << 16)]
_Width = Literal[32, 64, 128, 256, 512]


class _DraftKeys(Config, kw_only=True):
    num_nextn_predict_layers: _Index | None = None
    dspark_block_size: _Index | None = None
    dspark_noise_token_id: _Index = 0
    dspark_target_layer_ids: list[_Index] = []
    dspark_markov_rank: _Index = 0
    dspark_n_routed_experts: _Index | None = None
    dspark_num_experts_per_tok: _Index | None = None


def _with_sound_draft_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Draft layers cannot change a token, so a fault in their keys only leaves them unused."""
    own = set(_DraftKeys.__struct_fields__) - set(Config.__struct_fields__)
    others = {key: value for key, value in config.items() if key not in own}
    stated = without_nulls({key: config.get(key) for key in own})
    try:
        msgspec.convert(stated, _DraftKeys)
    except msgspec.ValidationError:
        return others
    return others | stated


class DeepSeekV4(_DraftKeys, kw_only=True):
    known_ratios = 0, OVERLAPPING_RATIO, 128
    taps_inputs = False
    """Whether DSpark reads the inputs of its target layers, and not their outputs."""

    compress_ratios: list[_Index]
    vocab_size: Annotated[int, Meta(ge=1, le=MAX_VOCABULARY)] = 129_280
    hidden_size: Count = 4096
    num_hidden_layers: LayerCount = 43
    max_position_embeddings: Count = 1 << 20
    rms_norm_eps: Epsilon = 1e-6
    num_attention_heads: _Few = 64
    num_key_value_heads: Count = 1
    head_dim: _Width = 512
    qk_rope_head_dim: Count = 64
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    sliding_window: _Many = 128
    rope_theta: Amount = 10_000.0
    compress_rope_theta: Amount = 160_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    index_n_heads: _Few = 64
    index_head_dim: _Width = 128
    index_topk: _Many = 512
    hc_mult: Count = RESIDUALS
    hc_sinkhorn_iters: _Few = 20
    hc_eps: Epsilon = 1e-6
    n_routed_experts: ExpertCount = 256
    n_shared_experts: int = 1
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Count = 2048
    num_hash_layers: _Index = 3
    scoring_func: str = "sqrtsoftplus"
    topk_method: str = "noaux_tc"
    norm_topk_prob: bool = True
    gate_temp: float = 1
    routed_scaling_factor: Amount = 1.5
    swiglu_limit: Amount = 10.0
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    expert_dtype: str | None = None

    @classmethod
    def flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        return _with_sound_draft_keys(as_published(config))

    def describe(self) -> DeepSeekSpec:
        self._check()
        every = tuple(range(self.num_hidden_layers))
        ratios = tuple(self.compress_ratios[: self.num_hidden_layers])  # the rest are the draft layers'
        for ratio in ratios:
            require("an entry of compress_ratios", ratio, *self.known_ratios)
        indexed = tuple(layer for layer, ratio in enumerate(ratios) if ratio == OVERLAPPING_RATIO)
        return DeepSeekSpec(
            vocab_size=self.vocab_size,
            context=min(self.max_position_embeddings, MAX_CONTEXT),
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            query_heads=self.num_attention_heads,
            key_heads=1,
            head_width=self.head_dim,
            norm_eps=self.rms_norm_eps,
            rope_theta=self.compress_rope_theta,
            attention_bias=False,
            tied_embeddings=self.tie_word_embeddings,
            rope_scaling=self._scaling(),
            sinks=True,
            window=self.sliding_window,
            windowed_layers=every,
            experts=Experts(
                self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size, every
            ),
            formats=self._formats(),
            is_v41=False,
            query_rank=self.q_lora_rank,
            rotary_width=self.qk_rope_head_dim,
            output_groups=self.o_groups,
            output_rank=self.o_lora_rank,
            ratios=ratios,
            sources=tuple(layer for layer, ratio in enumerate(ratios) if ratio),
            indexer=Indexer(indexed, self.index_n_heads, self.index_head_dim, self.index_topk),
            plain_theta=self.rope_theta,
            sinkhorn_rounds=self.hc_sinkhorn_iters,
            mix_eps=self.hc_eps,
            gate_limit=self.swiglu_limit,
            routed_scale=self.routed_scaling_factor,
            hashed_layers=self.num_hash_layers,
            drafting=self._drafting(),
            draft_layers=self._draft_layers(),
            draft_experts=Experts(
                self.dspark_n_routed_experts or self.n_routed_experts,
                self.dspark_num_experts_per_tok or self.num_experts_per_tok,
                self.moe_intermediate_size,
                tuple(range(self._draft_layers())),
            ),
        )

    def _draft_layers(self) -> int:
        """V4's releases with DSpark still count one, and name all three only in `compress_ratios`."""
        counted = self.num_nextn_predict_layers or 0
        return (
            max(counted, len(self.compress_ratios) - self.num_hidden_layers) if self.dspark_block_size else 1
        )

    def _drafting(self) -> Drafting | None:
        """Draft layers of a kind that we do not know are left unused."""
        layers, rows = self.num_hidden_layers, self.dspark_block_size
        if not self.num_nextn_predict_layers or any(self.compress_ratios[layers:]):
            return None
        if not rows:
            return None if self.taps_inputs else Drafting((layers - 1,), RESIDUALS * self.hidden_size)
        taps = tuple(layer - self.taps_inputs for layer in sorted(set(self.dspark_target_layer_ids)))
        fits = rows <= MOST_BLOCK_ROWS and self.dspark_noise_token_id < self.vocab_size
        if not (fits and taps and 0 <= taps[0] <= taps[-1] < layers):
            return None
        return Drafting(
            taps, self.hidden_size, Block(rows, self.dspark_noise_token_id, 0, self.dspark_markov_rank)
        )

    def _formats(self) -> StoredFormats:
        """The type of the experts may be stated inside `quantization_config`, or beside it."""
        stated = self.quantization_config
        return describe_formats(stated and {"expert_dtype": self.expert_dtype} | without_nulls(stated))

    def _check(self) -> None:
        fixed = {"num_key_value_heads": 1, "hc_mult": RESIDUALS, "n_shared_experts": 1, "gate_temp": 1}
        named = {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "hidden_act": "silu"}
        absent = dict.fromkeys(("attention_bias", "mlp_bias"), False)
        for key, value in (*fixed.items(), *named.items(), *absent.items(), ("norm_topk_prob", True)):
            require(key, getattr(self, key), value)
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(f"compress_ratios names fewer than the {self.num_hidden_layers} layers")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            raise ValueError("qk_rope_head_dim must be even, and at most head_dim and index_head_dim")
        if not 2 <= self.num_experts_per_tok <= self.n_routed_experts:
            raise ValueError("num_experts_per_tok must be from 2 to n_routed_experts")

    def _scaling(self) -> YarnScaling | None:
        """Unlike others' YaRN, it leaves the size of queries and keys alone."""
        rope = self.rope_scaling or self.rope_parameters or Rope()
        require("rope_type", rope.rope_type or rope.type, "default", "yarn")
        require("the rope's attention_factor", rope.attention_factor, None, 1)
        scaling = describe_scaling(rope, self.max_position_embeddings)
        return replace(scaling, attention_factor=1.0) if isinstance(scaling, YarnScaling) else None


class DeepSeekV41(DeepSeekV4, kw_only=True):
    known_ratios = 0, 1, 2
    taps_inputs = True

    kv_source_layer_ids: list[_Index]
    index_source_layer_ids: list[_Index]
    candidate_source_layer_id: int
    engram_layer_ids: list[_Index]
    hidden_size: Count = 5120
    num_hidden_layers: LayerCount = 40
    rms_norm_eps: Epsilon = 1e-20
    q_lora_rank: Count = 1280
    index_n_heads: _Few = 32
    n_routed_experts: ExpertCount = 384
    moe_intermediate_size: Count = 2304
    num_hash_layers: _Index = 0
    candidate_topk_blocks: _Many = 2048
    candidate_block_size: Literal[1, 2, 4, 8, 16, 32] = 8
    engram_num_embeddings: list[Count] = []
    engram_max_ngram_size: Annotated[int, Meta(ge=2, le=16)] = 4
    engram_n_heads: _Few = 8
    engram_head_dim: Annotated[int, Meta(ge=1, multiple_of=ENGRAM_GROUP)] = 256
    engram_vocab_size: Annotated[int, Meta(ge=2, le=1 << 32)] = 16_000_000
    engram_pad_token_id: _Index = 2
    engram_compressed_vocab_size: Count = 99_092

    @classmethod
    def flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The vision tower is not loaded."""
        outer = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
        return _with_sound_draft_keys(outer | msgspec.convert(config.get("text_config", {}), dict[str, Any]))

    def describe(self) -> DeepSeekSpec:
        require("num_hash_layers", self.num_hash_layers, 0)
        spec = super().describe()
        indexer = replace(spec.indexer, layers=tuple(sorted(set(self.index_source_layer_ids))))
        if (layer := self.candidate_source_layer_id) >= 0:
            blocks, entries = self.candidate_topk_blocks, self.candidate_block_size
            indexer = replace(indexer, candidate_layer=layer, candidate_blocks=blocks, block_entries=entries)
        sources = tuple(sorted(set(self.kv_source_layer_ids)))
        spec = replace(spec, is_v41=True, sources=sources, indexer=indexer, engram=self._engram())
        _check_sharing(spec)
        return spec

    def _engram(self) -> Engram | None:
        layers, rows = tuple(self.engram_layer_ids), tuple(self.engram_num_embeddings)
        if not layers:
            return None
        if len(set(layers)) < len(layers) or max(layers) >= self.num_hidden_layers:
            raise ValueError("engram_layer_ids names a layer twice, or one that does not exist")
        if len(rows) != len(layers):
            raise ValueError("engram_num_embeddings must give a size for each of engram_layer_ids")
        if self.engram_pad_token_id >= self.vocab_size:
            raise ValueError("engram_pad_token_id is outside the vocabulary")
        return Engram(
            layers,
            rows,
            longest=self.engram_max_ngram_size,
            heads=self.engram_n_heads,
            width=self.engram_head_dim,
            buckets=self.engram_vocab_size,
            pad_token=self.engram_pad_token_id,
            distinct_tokens=self.engram_compressed_vocab_size,
        )


def _check_sharing(spec: DeepSeekSpec) -> None:
    """Public implementations differ on schedules that break these rules."""
    compressed = {layer for layer, ratio in enumerate(spec.ratios) if ratio}
    if not set(spec.sources) <= set(spec.indexer.layers) <= compressed:
        raise ValueError(
            "each of kv_source_layer_ids must be in index_source_layer_ids, and each of those needs a compress ratio"
        )
    for layer in sorted(compressed):
        has_source = any(source <= layer for source in spec.sources)
        if not has_source or spec.ratios[spec.source_of(layer)] != spec.ratios[layer]:
            raise ValueError(f"layer {layer} follows none of kv_source_layer_ids that has its compress ratio")
    if spec.indexer.candidate_layer not in (None, *spec.sources[-1:]):
        raise ValueError("candidate_source_layer_id must be the last of kv_source_layer_ids")
