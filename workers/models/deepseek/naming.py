"""The model reads DeepSeek's names. transformers saves its own, or by default a mixture of both."""

from tf_actor.workers.checkpoint import Naming

_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"(?<=\.shared_experts\.)gate_proj\.", "w1."),
    (r"(?<=\.shared_experts\.)down_proj\.", "w2."),
    (r"(?<=\.shared_experts\.)up_proj\.", "w3."),
    (r"\.self_attn\.", ".attn."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.([qo]_[ab]|kv)_proj\.", r".w\1."),
    (r"\.compressor\.indexer\.(?:scorer\.)?(wq_b|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.position_bias$", ".ape"),
    (r"\.markov_head\.embed\.", ".markov_head.markov_w1."),
    (r"\.markov_head\.head\.", ".markov_head.markov_w2."),
)
_SKIPPED = (
    r"^mtp\.",  # the draft layers, which may go unused
    r"^(vision\.|aligner\.|image_)|\.bias_vl$",  # for images
    r"\.engram\.embed\.",  # the tables, which stay on the disk
    r"\.engram\.wkv\.(weight|scale)$",  # the tables' shards repeat it, beside a pack's own
    r"\.wo_a\.slice\.",  # each rank reads those of its own groups
)
NAMING = Naming(_RENAMES, _SKIPPED)
