"""Choosing a chunk whose steps fill the time between two rounds.

A large chunk's MLP is one long step. Where only a few fit between two rounds, the round must often come early, and
a slightly smaller chunk may fit one more.
"""

from collections.abc import Callable
from typing import NamedTuple

_COARSE = 0.2  # Steps shorter than this share of the spare time waste too little of it to matter.
_SIZES = 16  # So many are tried, from the largest down to half of it.
_GAPS = 12


class Cycle(NamedTuple):
    """The bound allows so many seconds of prefill, and then needs a round."""

    spare: float
    round_seconds: float


def best_packed(most: int, halves_of: Callable[[int], tuple[float, float]], cycle: Cycle) -> int:
    """`halves_of` gives the seconds of a layer's attention and of its MLP, for so many rows."""
    if not _COARSE * cycle.spare < halves_of(most)[1] <= cycle.spare:
        return most
    counts = [most - most * index // (2 * _SIZES) for index in range(_SIZES)]
    return max(counts, key=lambda count: count * _layers_a_second(*halves_of(count), cycle))


def _layers_a_second(attention: float, mlp: float, cycle: Cycle) -> float:
    """Attention's steps are short, so it is taken to fill whatever time is left."""
    layer, done = attention + mlp, 0.0
    for _ in range(_GAPS):
        layers, into = divmod(done + cycle.spare, layer)
        done = layers * layer + min(into, attention)
    return done / layer / (done + _GAPS * cycle.round_seconds)
