"""Paged attention, with one arithmetic for prefill and decode.

A head's part of a page is its keys as one panel [width, 32 tokens], then its values as panels
[32 tokens, 32 dimensions], in float16 or E4M3. A *line* is a row of a panel, in 16-bit words.

Each segment of keys gives a query a *partial*: weighted values, their weights' sum, and the top score that the
weights are relative to. Partials fold left to right, so one thread may fold them as it goes, or several threads
at once, with `fold_segments` after them.
"""

import math
from typing import Any

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.floats import FP8_FACTOR, product_float16, product_unscaled_fp8
from tf_actor.workers.kernels.cpu.simd import (
    INFINITY,
    LANES,
    exp,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    larger,
    load,
    load_first,
    power_of_two_below,
    splat,
    store,
    store_byte,
    store_first,
    store_halves,
    where_at_least,
)
from tf_actor.workers.kernels.cpu.tile import PANEL, TILE_ROWS
from tf_actor.workers.kernels.interface import Heads

assert PAGE_TOKENS == PANEL

SEGMENT_TOKENS = 256
"""Segments lie at absolute positions."""

_SCORES_STRIDE = SEGMENT_TOKENS + LANES  # rows a power of two apart would share cache sets
_FP8_LINE, _FP8_MAX = PANEL // 2, 448.0


def padded_width(width: int) -> int:
    return -(-width // PANEL) * PANEL


def partial_floats(width: int) -> int:
    """A partial is the padded values, then a vector whose first lanes are the sum and the top score."""
    return padded_width(width) + LANES


def head_halves(heads: Heads) -> int:
    return (heads.width + padded_width(heads.width)) * (_FP8_LINE if heads.is_fp8 else PANEL)


def scratch_floats(heads: Heads, block_rows: int) -> int:
    """`attend` needs so many of its thread's scratch."""
    size, queries = partial_floats(heads.width), block_rows * heads.queries // heads.keys
    return TILE_ROWS * (_SCORES_STRIDE + size) + queries * (size + heads.width + 1)


_padded = helper(padded_width)


@helper
def _product(
    line: int,
    a: Any,
    a_stride: int,
    rows: int,
    panel: Any,
    depth: int,
    out: Any,
    stride: int,
    resume: bool,
    ahead: Any,
) -> None:
    if line == _FP8_LINE:
        product_unscaled_fp8(a, a_stride, rows, panel, depth, 0, out, stride, resume, ahead, 1)
    else:
        product_float16(a, a_stride, rows, panel, depth, 0, out, stride, resume, ahead, 1)


@helper
def _round_to_fp8(source: Any, width: int, scale: float, rounded: Any) -> None:
    """Leave each value's E4M3 code in a 16-bit word. Adding a large number rounds away the bits that it lacks."""
    top = splat(_FP8_MAX)
    for at in range(0, width, LANES):
        values = load_first(source + at, width - at) / splat(scale)
        values = larger(splat(-_FP8_MAX), where_at_least(values, top, top, values))
        rounder = larger(power_of_two_below(values), splat(2.0**-6)) * splat(1.5 * 2**20)
        store_halves(rounded + at, (values + rounder - rounder) * splat(1 / FP8_FACTOR))
    for at in range(width):
        rounded[at] = rounded[at] >> 8 & 0x80 | rounded[at] >> 7 & 0x7F


@helper
def _store_in_fp8(
    key: Any, value: Any, width: int, scales: Any, rounded: Any, target: Any, token: int
) -> None:
    _round_to_fp8(key, width, scales[0], rounded)
    for at in range(width):
        store_byte(target, at * PANEL + token, rounded[at])
    _round_to_fp8(value, width, scales[1], rounded)
    for at in range(_padded(width)):
        store_byte(
            target, (width + at // PANEL * PANEL + token) * PANEL + at % PANEL, rounded[at] * (at < width)
        )


@helper
def _rotate(source: Any, angles: Any, rotates: int, width: int, scale: float, target: Any) -> None:
    if not rotates:
        for at in range(0, width, LANES):
            store_first(target + at, load_first(source + at, width - at) * splat(scale), width - at)
        return
    half = width // 2
    for at in range(0, half, LANES):
        count = half - at
        low, high = load_first(source + at, count), load_first(source + (half + at), count)
        cosine, sine = load_first(angles + at, count), load_first(angles + (half + at), count)
        store_first(target + at, (low * cosine - high * sine) * splat(scale), count)
        store_first(target + (half + at), (high * cosine + low * sine) * splat(scale), count)


@Kernel
def store_keys_and_values(
    item: int,
    scratch: Floats,
    qkv: Floats,
    qkv_stride: int,
    queries: int,
    keys: int,
    width: int,
    rotary: Floats,
    rotates: int,
    pages: Halves,
    page_stride: int,
    table: Ints,
    table_stride: int,
    scales: Floats,
    is_fp8: int,
    slots: Ints,
    positions: Ints,
    blocks: Ints,
    rounded: Halves,
) -> None:
    """An item is one block of rows for one head. `rounded` has a padded head's room for each item."""
    block, head = item // keys, item % keys
    key, line = rounded + item * _padded(width), _FP8_LINE if is_fp8 else PANEL
    for row in range(blocks[2 * block], blocks[2 * block] + blocks[2 * block + 1]):
        position = positions[row]
        page, token = table[slots[row] * table_stride + position // PAGE_TOKENS], position % PAGE_TOKENS
        target = pages + (page * page_stride + head * (width + _padded(width)) * line)
        source = qkv + (row * qkv_stride + (queries + head) * width)
        _rotate(source, rotary + position * width, rotates, width, 1.0, scratch)
        if is_fp8:
            _store_in_fp8(scratch, source + keys * width, width, scales + 2 * head, key, target, token)
            continue
        for at in range(0, _padded(width), LANES):
            store_halves(key + at, load_first(scratch + at, width - at))
            value = load_first(source + (keys * width + at), width - at)
            store_halves(target + ((width + at // PANEL * PANEL + token) * PANEL + at % PANEL), value)
        for at in range(width):
            target[at * PANEL + token] = key[at]


@helper
def _to_weights(scores: Any, visible: int, totals: Any) -> None:
    """Replace one query's first `visible` scores by their weights, and note the sum and top score."""
    whole = visible // LANES * LANES
    last = keep_first(load(scores + whole), visible - whole, -INFINITY)
    tops = last
    for at in range(0, whole, LANES):
        tops = larger(load(scores + at), tops)
    top = splat(lane_max(tops))
    sums = splat(0.0)
    for at in range(0, whole, LANES):
        weights = exp(load(scores + at) - top)
        store(scores + at, weights)
        sums = sums + weights
    weights = exp(last - top)
    store(scores + whole, weights)
    totals[0], totals[1] = lane_sum(sums + weights), lane_max(tops)


@helper
def _weigh_values(
    weights: Any, rows: int, segment: Any, first: int, end: int, width: int, partials: Any, stride: int
) -> None:
    """Go on with the rows' sums over the segment's keys from `first` up to `end`."""
    pages, page_stride, table, line, hidden = segment
    while first < end:
        index, token = first // PAGE_TOKENS, first % PAGE_TOKENS
        depth = min(end - first, PAGE_TOKENS - token)
        values = pages + (table[index] * page_stride + (width + token) * line)
        following = pages + (table[min(index + 1, (end - 1) // PAGE_TOKENS)] * page_stride + width * line)
        for at in range(0, width, PANEL):
            panel, ahead, sums = values + at * line, following + at * line, partials + at
            _product(
                line, weights + first, _SCORES_STRIDE, rows, panel, depth, sums, stride, first > hidden, ahead
            )
        first += depth


@helper
def _segment_partials(
    queries: Any,
    rows: int,
    limits: Any,
    start: int,
    hidden: int,
    head: Any,
    width: int,
    scores: Any,
    out: Any,
    stride: int,
) -> None:
    """The partials of a tile of queries for the segment at `start`. `limits` rise, and exceed `start`.

    The segment's first `hidden` keys lie before the window, which all the queries then share.
    """
    pages, page_stride, whole_table, line = head
    table = whole_table + start // PAGE_TOKENS
    common = min(SEGMENT_TOKENS, int(limits[0]) - start)
    last_page = (min(SEGMENT_TOKENS, int(limits[rows - 1]) - start) - 1) // PAGE_TOKENS
    first_page, skipped = hidden // PAGE_TOKENS, hidden // LANES * LANES
    for index in range(first_page, last_page + 1):
        panel = pages + table[index] * page_stride
        ahead = pages + (
            table[index + 1] * page_stride
            if index < last_page
            else table[first_page] * page_stride + width * line
        )
        _product(
            line, queries, width, rows, panel, width, scores + index * PANEL, _SCORES_STRIDE, False, ahead
        )
    for row in range(rows):
        visible = min(SEGMENT_TOKENS, int(limits[row]) - start)
        own_scores = scores + row * _SCORES_STRIDE
        for key in range(skipped, hidden):
            own_scores[key] = -INFINITY
        _to_weights(own_scores + skipped, visible - skipped, out + (row * stride + _padded(width)))
    segment = (pages, page_stride, table, line, hidden)
    _weigh_values(scores, rows, segment, hidden, common, width, out, stride)
    # A masked slot may hold anything, NaN included, so each row reads its last few values alone.
    for row in range(1, rows):
        visible = min(SEGMENT_TOKENS, int(limits[row]) - start)
        _weigh_values(
            scores + row * _SCORES_STRIDE, 1, segment, common, visible, width, out + row * stride, stride
        )


@helper
def _fold(state: Any, partial: Any, width: int, first: bool) -> None:
    padded = _padded(width)
    if first:
        for at in range(0, padded + LANES, LANES):
            store(state + at, load(partial + at))
        return
    top = max(state[padded + 1], partial[padded + 1])
    old, new = exp(splat(state[padded + 1] - top)), exp(splat(partial[padded + 1] - top))
    for at in range(0, padded, LANES):
        store(state + at, fma(load(state + at), old, load(partial + at) * new))
    store_first(state + padded, fma(splat(state[padded]), old, splat(partial[padded]) * new), 1)
    state[padded + 1] = top


@helper
def _first_key(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@helper
def _write_result(state: Any, width: int, sink: Any, has_sink: int, out: Any) -> None:
    total = splat(state[_padded(width)])
    if has_sink:
        total = total + exp(splat(min(sink[0] - state[_padded(width) + 1], 80.0)))
    for at in range(0, width, LANES):
        store_first(out + at, load(state + at) / total, width - at)


@Kernel
def attend(
    item: int,
    scratch: Floats,
    qkv: Floats,
    qkv_stride: int,
    queries: int,
    keys: int,
    width: int,
    rotary: Floats,
    rotates: int,
    pages: Halves,
    page_stride: int,
    table: Ints,
    table_stride: int,
    scales: Floats,
    is_fp8: int,
    slots: Ints,
    positions: Ints,
    blocks: Ints,
    block_count: int,
    splits: int,
    segments: int,
    window: int,
    length: int,
    sinks: Floats,
    has_sinks: int,
    out: Floats,
    out_stride: int,
) -> None:
    """An item is one block of rows for one key head, whose queries form the rows of the tiles.

    With `splits`, that many items share its segments, and leave their partials in `out` as
    [rows, query heads, `segments`] for `fold_segments`.
    """
    shares = max(1, splits)
    share, block, key_head = item % shares, item // shares % block_count, item // shares // block_count
    first_row, group = blocks[2 * block], queries // keys
    count, position = blocks[2 * block + 1] * group, positions[first_row]
    lowest = _first_key(position, window) // SEGMENT_TOKENS
    needed = ((length or position + blocks[2 * block + 1]) - 1) // SEGMENT_TOKENS + 1 - lowest
    first_segment, end_segment = lowest + needed * share // shares, lowest + needed * (share + 1) // shares
    if count == 0 or first_segment == end_segment:
        return
    size, line = _padded(width) + LANES, _FP8_LINE if is_fp8 else PANEL
    query_scale = (scales[2 * key_head] * FP8_FACTOR if is_fp8 else 1.0) / math.sqrt(width)
    scores = scratch
    partials = scores + TILE_ROWS * _SCORES_STRIDE
    states = partials + TILE_ROWS * size
    rotated = states + count * size
    limits = rotated + count * width  # keys that each query sees; exact as floats below 2**24
    for query in range(count):
        token = query // group
        source = qkv + ((first_row + token) * qkv_stride + (key_head * group + query % group) * width)
        angles = rotary + (position + token) * width
        _rotate(source, angles, rotates, width, query_scale, rotated + query * width)
        limits[query] = length or position + token + 1
    head_pages = pages + key_head * (width + _padded(width)) * line
    head = (head_pages, page_stride, table + slots[first_row] * table_stride, line)
    for segment in range(first_segment, end_segment):
        start = segment * SEGMENT_TOKENS
        first = 0 if length else max(0, start - position) * group
        while first < count:
            first_key = _first_key(position + first // group, window)
            if first_key >= start + SEGMENT_TOKENS:
                break
            rows = min(TILE_ROWS, group - first % group if window else count - first)
            tile, hidden = rotated + first * width, max(0, first_key - start)
            _segment_partials(tile, rows, limits + first, start, hidden, head, width, scores, partials, size)
            for query in range(first, first + rows):
                partial = partials + (query - first) * size
                for at in range(0, _padded(width) * is_fp8, LANES):
                    store(partial + at, load(partial + at) * splat(scales[2 * key_head + 1] * FP8_FACTOR))
                if splits:
                    index = (first_row + query // group) * queries + key_head * group + query % group
                    _fold(out + (index * segments + segment) * size, partial, width, True)
                else:
                    _fold(states + query * size, partial, width, start <= first_key)
            first += rows
    for query in range(0 if splits else count):
        own_head = key_head * group + query % group
        target = out + ((first_row + query // group) * out_stride + own_head * width)
        _write_result(states + query * size, width, sinks + own_head, has_sinks, target)


@Kernel
def fold_segments(
    item: int,
    scratch: Floats,
    partials: Floats,
    segments: int,
    queries: int,
    width: int,
    positions: Ints,
    window: int,
    sinks: Floats,
    has_sinks: int,
    out: Floats,
    out_stride: int,
) -> None:
    """An item is one query head of one row."""
    row, head, size = item // queries, item % queries, _padded(width) + LANES
    first = _first_key(positions[row], window) // SEGMENT_TOKENS
    for segment in range(first, positions[row] // SEGMENT_TOKENS + 1):
        _fold(scratch, partials + (item * segments + segment) * size, width, segment == first)
    _write_result(scratch, width, sinks + head, has_sinks, out + (row * out_stride + head * width))
