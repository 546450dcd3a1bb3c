"""DeepSeek's cache: rotating and rounding its rows, storing and pooling them, and attending to them."""

import math
from typing import Any

import numpy as np

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.norm import dot
from tf_actor.workers.kernels.cpu.simd import INFINITY, LANES, fma, load, splat, store
from tf_actor.workers.kernels.deepseek import Rounding

_FP8, _NVFP4 = Rounding.FP8.value, Rounding.NVFP4.value
# Bits after the point, the exponent of the smallest normal value, and the largest value.
_E4M3, _E2M1 = (3, -6, 448.0), (1, 0, 6.0)


@helper
def shelved(rows: Any, page_stride: int, pages: Any, ratio: int, width: int, index: int) -> Any:
    """Where a sequence's row of this index lies. `pages` is the sequence's own table."""
    last = (index + 1) * ratio - 1
    return rows + (pages[last // PAGE_TOKENS] * page_stride + last % PAGE_TOKENS // ratio * width)


@helper
def _nearest(x: float, format: tuple[int, int, float]) -> float:
    bits, least_exponent, largest = format
    x = max(-largest, min(x, largest))
    step = math.ldexp(1.0, max(math.frexp(x)[1] - 1, least_exponent) - bits)
    rounded: float = np.rint(x / step) * step
    return rounded


@helper
def _block_scale(top: float, rounding: int) -> float:
    if rounding == _NVFP4:
        return _nearest(float(np.float32(max(top, 6 * 2.0**-9) / 6)), _E4M3)
    floor, largest = (1e-4, 448.0) if rounding == _FP8 else (6 * 2.0**-126, 6.0)
    fraction, exponent = math.frexp(np.float32(max(top, floor)) * np.float32(1 / largest))
    return math.ldexp(1.0, exponent - (fraction == 0.5))


@helper
def _round(values: Any, width: int, rounding: int) -> None:
    size, format = 16 if rounding == _NVFP4 else 32, _E4M3 if rounding == _FP8 else _E2M1
    for first in range(0, width, size):
        top = 0.0
        for at in range(first, first + size):
            top = max(top, abs(values[at]))
        scale = _block_scale(top, rounding)
        for at in range(first, first + size):
            values[at] = _nearest(float(values[at] / np.float32(scale)), format) * scale


@Kernel
def turn(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    columns: int,
    width: int,
    rotary: Floats,
    turned: int,
    positions: Ints,
    ratio: int,
    direction: int,
    rounding: int,
) -> None:
    own, angles = x + row * x_stride, rotary + max(0, positions[row] + 1 - ratio) * turned
    for end in range(width, columns + 1, width):
        for pair in range(turned // 2):
            at, cosine, sine = end - turned + 2 * pair, angles[pair], angles[turned // 2 + pair]
            sine *= np.float32(direction)
            own[at], own[at + 1] = (
                own[at] * cosine - own[at + 1] * sine,
                own[at] * sine + own[at + 1] * cosine,
            )
    if rounding:
        _round(own, columns, rounding)


@Kernel
def shelve(
    row: int,
    scratch: Floats,
    slots: Ints,
    positions: Ints,
    rows: Floats,
    page_stride: int,
    table: Ints,
    table_stride: int,
    ratio: int,
    x: Floats,
    x_stride: int,
    width: int,
) -> None:
    if (positions[row] + 1) % ratio == 0:
        target = shelved(
            rows, page_stride, table + slots[row] * table_stride, ratio, width, positions[row] // ratio
        )
        for at in range(0, width, LANES):
            store(target + at, load(x + (row * x_stride + at)))


@Kernel
def pool(
    row: int,
    scratch: Floats,
    slots: Ints,
    positions: Ints,
    rows: Floats,
    page_stride: int,
    table: Ints,
    table_stride: int,
    ratio: int,
    groups: int,
    bias: Floats,
    biased: int,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    """A running softmax: `out` holds each column's weighted sum, and `scratch` its top gate and total weight."""
    end, pages, gates = positions[row] + 1, table + slots[row] * table_stride, groups * width
    sums, tops, totals = out + row * out_stride, scratch, scratch + width
    for at in range(width):
        sums[at], tops[at], totals[at] = 0, -INFINITY, 1
    for position in range(max(0, end - groups * ratio), end if end % ratio == 0 else 0):
        half = 0 if position < end - ratio else gates - width
        values = shelved(rows, page_stride, pages, 1, 2 * gates, position) + half
        for at in range(width):
            gate = values[gates + at] + (bias[position % ratio * gates + half + at] if biased else 0)
            top = max(tops[at], gate)
            kept, weight = math.exp(tops[at] - top), math.exp(gate - top)
            sums[at] = sums[at] * kept + values[at] * weight
            totals[at], tops[at] = totals[at] * kept + weight, top
    for at in range(width):
        sums[at] /= totals[at]


@helper
def _take_in(query: Any, key: Any, width: int, top: float, total: float, sums: Any) -> tuple[float, float]:
    """One step of a running softmax."""
    score = dot(query, key, width) / math.sqrt(width)
    kept, weight = (math.exp(top - score), 1.0) if score > top else (1.0, math.exp(score - top))
    for at in range(0, width, LANES):
        store(sums + at, fma(splat(weight), load(key + at), load(sums + at) * splat(kept)))
    return max(top, score), total * kept + weight


@Kernel
def attend(
    item: int,
    sums: Floats,
    slots: Ints,
    positions: Ints,
    recent: Floats,
    recent_stride: int,
    recent_table: Ints,
    table_stride: int,
    window: int,
    entries: Floats,
    entries_stride: int,
    entries_table: Ints,
    ratio: int,
    picks: Ints,
    picks_stride: int,
    most: int,
    queries: Floats,
    queries_stride: int,
    heads: int,
    width: int,
    sinks: Floats,
) -> None:
    """An item is a head of a row. A `ratio` of 0 means no entries, and a `most` of 0 all of them."""
    row, head = item // heads, item % heads
    query = queries + (row * queries_stride + head * width)
    end = positions[row] + 1
    own = slots[row] * table_stride
    top, total = float(sinks[head]), 1.0
    for at in range(width):
        sums[at] = 0
    for position in range(max(0, end - window), end):
        key = shelved(recent, recent_stride, recent_table + own, 1, width, position)
        top, total = _take_in(query, key, width, top, total, sums)
    seen = end // ratio if ratio else 0
    for place in range(min(seen, most) if most else seen):
        entry = picks[row * picks_stride + place] if most else place
        key = shelved(entries, entries_stride, entries_table + own, ratio, width, entry)
        top, total = _take_in(query, key, width, top, total, sums)
    for at in range(width):
        query[at] = sums[at] / total
