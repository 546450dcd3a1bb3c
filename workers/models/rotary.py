"""The table of rotary positions, with the scalings that stretch a context."""

import math

import torch
from torch import Tensor

from tf_actor.protocol.families.rope import Llama3Scaling, ProportionalScaling, YarnScaling
from tf_actor.protocol.families.spec import ModelSpec

_BLOCK = 16384


def rotary_table(spec: ModelSpec, context: int, device: torch.device) -> Tensor:
    """Cosines and sines. The angles are rounded to float32, as they were in training."""
    frequencies, scaling = _frequencies(spec), spec.rope_scaling
    size = scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0
    table = torch.empty(context, spec.rotated_width, device=device)
    for first in range(0, context, _BLOCK):
        positions = torch.arange(first, min(context, first + _BLOCK)).float()
        angles = torch.outer(positions, frequencies).double()
        table[first : first + len(positions)] = torch.cat([angles.cos(), angles.sin()], dim=1) * size
    return table


def _frequencies(spec: ModelSpec) -> Tensor:
    """Llama 3's scaling and YaRN slow the low frequencies by their factor, keep the high ones, and blend between."""
    plain: Tensor = 1.0 / spec.rope_theta ** (
        torch.arange(0, spec.rotated_width, 2).float() / spec.rotated_width
    )
    match scaling := spec.rope_scaling:
        case None:
            return plain
        case ProportionalScaling():
            plain[int(scaling.turning * spec.rotated_width // 2) :] = 0
            return plain / scaling.factor
        case Llama3Scaling():
            turns = plain * scaling.original_context / math.tau
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        case YarnScaling():
            fast, slow = _yarn_ramp(spec, scaling)
            kept = (slow - torch.arange(len(plain))) / (slow - fast)
    return torch.lerp(plain / scaling.factor, plain, kept.clamp(0, 1))


def _yarn_ramp(spec: ModelSpec, scaling: YarnScaling) -> tuple[float, float]:
    """The pairs of dimensions that turn `beta_fast` and `beta_slow` times in the original context."""
    fast, slow = (
        spec.rotated_width / 2 * math.log(scaling.original_context / (math.tau * turns), spec.rope_theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, spec.rotated_width - 1)
    return fast, slow if slow != fast else slow + 0.001
