"""Paged attention, with one arithmetic for prefill and decode.

A head's part of a page is its keys as one panel [width, 32 tokens], then its values as panels
[32 tokens, 32 dimensions], in float16. Each segment of keys gives a query a *partial*: weighted values,
their weights' sum, and the top score that the weights are relative to. Partials fold left to right, so
one thread may fold them as it goes, or several threads at once, with `fold_segments` after them.
"""

import math
from typing import Any

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, helper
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
    splat,
    store,
    store_first,
    store_halves,
)
from tf_actor.workers.kernels.cpu.tile import PANEL, TILE_ROWS, product_float16

assert PAGE_TOKENS == PANEL

SEGMENT_TOKENS = 256
"""Segments lie at absolute positions."""

_SCORES_STRIDE = SEGMENT_TOKENS + LANES  # rows a power of two apart would share cache sets


def padded_width(width: int) -> int:
    return -(-width // PANEL) * PANEL


def partial_floats(width: int) -> int:
    """A partial is the padded values, then a vector whose first lanes are the sum and the top score."""
    return padded_width(width) + LANES


def head_halves(width: int) -> int:
    return (width + padded_width(width)) * PAGE_TOKENS


_padded = helper(padded_width)


@helper
def _product(
    a: Any, a_stride: int, rows: int, panel: Any, depth: int, out: Any, stride: int, resume: bool, ahead: Any
) -> None:
    product_float16(a, a_stride, rows, panel, depth, out, stride, resume, ahead, 1)


@helper
def _rotate(source: Any, angles: Any, width: int, scale: float, target: Any) -> None:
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
    pages: Halves,
    page_stride: int,
    table: Ints,
    table_stride: int,
    slots: Ints,
    positions: Ints,
    blocks: Ints,
    rounded: Halves,
) -> None:
    """An item is one block of rows for one head. `rounded` has a padded head's room for each item."""
    block, head = item // keys, item % keys
    key = rounded + item * _padded(width)
    for row in range(blocks[2 * block], blocks[2 * block] + blocks[2 * block + 1]):
        position = positions[row]
        page, token = table[slots[row] * table_stride + position // PAGE_TOKENS], position % PAGE_TOKENS
        target = pages + (page * page_stride + head * (width + _padded(width)) * PAGE_TOKENS)
        source = qkv + (row * qkv_stride + (queries + head) * width)
        _rotate(source, rotary + position * width, width, 1.0, scratch)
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
    pages, page_stride, table, hidden = segment
    while first < end:
        index, token = first // PAGE_TOKENS, first % PAGE_TOKENS
        depth = min(end - first, PAGE_TOKENS - token)
        values = pages + (table[index] * page_stride + (width + token) * PANEL)
        following = pages + (table[min(index + 1, (end - 1) // PAGE_TOKENS)] * page_stride + width * PANEL)
        for at in range(0, width, PANEL):
            panel, ahead, sums = values + at * PANEL, following + at * PANEL, partials + at
            _product(weights + first, _SCORES_STRIDE, rows, panel, depth, sums, stride, first > hidden, ahead)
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
    pages, page_stride, whole_table = head
    table = whole_table + start // PAGE_TOKENS
    common = min(SEGMENT_TOKENS, int(limits[0]) - start)
    last_page = (min(SEGMENT_TOKENS, int(limits[rows - 1]) - start) - 1) // PAGE_TOKENS
    first_page, skipped = hidden // PAGE_TOKENS, hidden // LANES * LANES
    for index in range(first_page, last_page + 1):
        panel = pages + table[index] * page_stride
        ahead = pages + (
            table[index + 1] * page_stride
            if index < last_page
            else table[first_page] * page_stride + width * PANEL
        )
        _product(queries, width, rows, panel, width, scores + index * PANEL, _SCORES_STRIDE, False, ahead)
    for row in range(rows):
        visible = min(SEGMENT_TOKENS, int(limits[row]) - start)
        own_scores = scores + row * _SCORES_STRIDE
        for key in range(skipped, hidden):
            own_scores[key] = -INFINITY
        _to_weights(own_scores + skipped, visible - skipped, out + (row * stride + _padded(width)))
    segment = (pages, page_stride, table, hidden)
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
    pages: Halves,
    page_stride: int,
    table: Ints,
    table_stride: int,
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
    size = _padded(width) + LANES
    scores = scratch
    partials = scores + TILE_ROWS * _SCORES_STRIDE
    states = partials + TILE_ROWS * size
    rotated = states + count * size
    limits = rotated + count * width  # keys that each query sees; exact as floats below 2**24
    for query in range(count):
        token = query // group
        source = qkv + ((first_row + token) * qkv_stride + (key_head * group + query % group) * width)
        _rotate(
            source, rotary + (position + token) * width, width, 1 / math.sqrt(width), rotated + query * width
        )
        limits[query] = length or position + token + 1
    head_pages = pages + key_head * (width + _padded(width)) * PAGE_TOKENS
    head = (head_pages, page_stride, table + slots[first_row] * table_stride)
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
