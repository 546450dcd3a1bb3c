"""A config's rotary positions."""

import math

from msgspec import Struct

from tf_actor.protocol.families.fields import Amount, Count, require


class Llama3Scaling(Struct, frozen=True, tag=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class YarnScaling(Struct, frozen=True, tag=True):
    factor: float
    beta_fast: float
    beta_slow: float
    original_context: int
    truncate: bool
    attention_factor: float


class ProportionalScaling(Struct, frozen=True, tag=True):
    factor: float
    turning: float
    """This share of the frequencies, the highest, is kept. The other pairs of dimensions do not turn."""


RopeScaling = Llama3Scaling | YarnScaling | ProportionalScaling


class Rope(Struct, forbid_unknown_fields=True):
    rope_type: str | None = None
    type: str = "default"  # the older name of `rope_type`
    rope_theta: Amount | None = None
    partial_rotary_factor: float = 1
    factor: Amount | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Amount | None = None
    high_freq_factor: Amount | None = None
    beta_fast: Amount | None = None
    beta_slow: Amount | None = None
    attention_factor: Amount | None = None
    truncate: bool = True


def describe_scaling(rope: Rope, context: int) -> RopeScaling | None:
    kind = rope.rope_type or rope.type
    require("rope_type", kind, "default", "llama3", "yarn")
    require("partial_rotary_factor", rope.partial_rotary_factor, 1)
    if kind == "default":
        return None
    original = rope.original_max_position_embeddings or context
    if kind == "yarn":
        factor = rope.factor or context / original
        attention = rope.attention_factor or 0.1 * math.log(max(factor, 1)) + 1
        return YarnScaling(
            factor, rope.beta_fast or 32, rope.beta_slow or 1, original, rope.truncate, attention
        )
    low, high = rope.low_freq_factor, rope.high_freq_factor
    if not (rope.factor and low and high and low < high):
        raise ValueError(
            "rope_type 'llama3' needs a factor, and a low_freq_factor below its high_freq_factor"
        )
    return Llama3Scaling(rope.factor, low, high, original)
