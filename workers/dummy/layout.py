"""What a tensor's name says of its size and of its stored format, as published checkpoints have them."""

import re

from tf_actor.protocol.families.deepseek.shape import TRELLIS_BLOCK
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.workers.dummy.noise import seed_of

_ADDS_TO_RESIDUAL = re.compile(r"\b(o_proj|down_proj|wo_b|w2|engram\.wkv|modality_projection)\b")
_MAKES_KEYS = re.compile(r"\b(k_proj|k_norm|kv_norm)\b")
_ROUTES = re.compile(r"\.(gate|router|weights_proj)$")
_HEAD = re.compile(r"(^|_)head$|embed_tokens$")
_COMPRESSES = re.compile(r"\.compressor\.|\.indexer\.wk$")
_ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")

_SHARP_KEYS = 3.0  # attention then picks a few keys; an even mean would send all rows to the same experts
_SMALL_BIAS = 0.1
_MOST_TRELLIS_BITS = 8
_SHARES = 1 << 20


def spread_of(name: str, inputs: int, spec: ModelSpec) -> float:
    """The standard deviation of its values. A vector has one input.

    A product keeps its input's size, and all layers together add about an embedding's size to the residual.
    """
    of_update: float = (spec.hidden_size * spec.layers) ** -0.5
    if name.endswith("bias"):
        return _SMALL_BIAS * of_update
    size = of_update if _ADDS_TO_RESIDUAL.search(name) else _SHARP_KEYS if _MAKES_KEYS.search(name) else 1.0
    return float(size * inputs**-0.5)


def is_routed_expert(layer: str) -> bool:
    return _ROUTED_EXPERT.search(layer) is not None


def is_fp8(layer: str) -> bool:
    """In a checkpoint that declares FP8."""
    return not any(pattern.search(layer) for pattern in (_ROUTES, _HEAD, _COMPRESSES))


def trellis_bits(layer: str, spec: ModelSpec) -> int:
    """0 unless it is in EXL3. A matrix has whole bits, so each takes one of the two beside the mean."""
    if not (spec.stored_format and spec.stored_format.bits and spec.deepseek) or _ROUTES.search(layer):
        return 0
    if ".indexer." in layer and _COMPRESSES.search(layer) and spec.deepseek.indexer.width % TRELLIS_BLOCK:
        return 0
    mean = spec.stored_format.bits[bool(_HEAD.search(layer))]
    bits = max(1, int(mean + seed_of(layer) % _SHARES / _SHARES))
    return bits if mean <= _MOST_TRELLIS_BITS else 0
