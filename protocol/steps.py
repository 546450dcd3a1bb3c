"""The steps at which a prefill chunk can stop.

A layer has two halves, attention and the MLP. Attention's cost grows with the context, so it takes the chunk's rows
in bands, a step for each. The MLP takes them all in one step, so that its experts' weights are read once.
"""

from collections.abc import Iterator
from typing import NamedTuple

BANDS = 8
LAYER_STEPS = BANDS + 1
ALL_BANDS = range(BANDS)

_BAND_UNIT = 32  # Kernels take rows in blocks, and a part of a block costs as much as a whole one.


class Stretch(NamedTuple):
    """The same bands of rows pass through consecutive halves. Half `2 * layer` is a layer's attention."""

    halves: range
    bands: range = ALL_BANDS

    @property
    def attention_layers(self) -> range:
        return range((self.halves.start + 1) // 2, (self.halves.stop + 1) // 2)

    @property
    def mlp_layers(self) -> range:
        return range(self.halves.start // 2, self.halves.stop // 2)


def stretches(steps: range) -> Iterator[Stretch]:
    """Yield the rest of an attention that is under way, then whole halves, then the start of an attention."""
    first_layer, first = divmod(steps.start, LAYER_STEPS)
    end_layer, end = divmod(steps.stop, LAYER_STEPS)
    whole = range(2 * first_layer + (first > 0), 2 * end_layer + (end == BANDS))
    if 0 < first < BANDS:
        yield _attention(first_layer, range(first, end if end_layer == first_layer else BANDS))
    if whole:
        yield Stretch(whole)
    if 0 < end < BANDS and whole.start <= whole.stop:
        yield _attention(end_layer, range(end))


def _attention(layer: int, bands: range) -> Stretch:
    return Stretch(range(2 * layer, 2 * layer + 1), bands)


def band_rows(count: int, bands: range) -> range:
    """Return which of a request's `count` rows lie in these bands. With few rows, the later bands are empty."""
    size = -(-count // (BANDS * _BAND_UNIT)) * _BAND_UNIT
    return range(min(count, bands.start * size), min(count, bands.stop * size))
