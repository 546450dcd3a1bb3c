"""Paged attention. Prefill and decode run the same loop, on tiles of the same shape.

A layer's part of a page is [key heads, 2, 32 tokens, width]: keys, then values. Each segment of keys gives a
query a *partial*: weighted values, their weights' sum, and the top score that the weights are relative to.
Partials fold left to right: in `attend` as it goes, or in `fold_segments` once programs have shared them out.
"""

import triton
import triton.language as tl

from tf_actor.protocol.pages import PAGE_TOKENS

SEGMENT_TOKENS = 512
"""Segments lie at absolute positions."""
TOTALS_FLOATS = 4
"""What follows a stored partial's values: the sum, the top score, and padding to 16 bytes."""

_PAGE = tl.constexpr(PAGE_TOKENS)
_SEGMENT = tl.constexpr(SEGMENT_TOKENS)
_TOTALS = tl.constexpr(TOTALS_FLOATS)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that differences of it are never NaN
_LARGEST_VALUE = tl.constexpr(65504.0)


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """`heads` and `angles` point to a head and its row of the rotary table, for each row of the result."""
    HALF: tl.constexpr = WIDTH // 2
    at = tl.arange(0, PADDED)[None, :]
    inside = present[:, None] & (at < WIDTH)
    own = tl.load(heads[:, None] + at, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(heads[:, None] + (at + HALF) % WIDTH, mask=inside, other=0.0).to(tl.float32)
    cosine = tl.load(angles[:, None] + at % HALF, mask=inside, other=0.0)
    sine = tl.load(angles[:, None] + HALF + at % HALF, mask=inside, other=0.0)
    return own * cosine + tl.where(at < HALF, -partner, partner) * sine


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    """A tile multiplies later rows' values by a weight of zero, which must give zero."""
    return tl.where(values == values, tl.minimum(tl.maximum(values, -_LARGEST_VALUE), _LARGEST_VALUE), 0.0)


@triton.jit(do_not_specialize=["rows"])
def store_keys_and_values(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a tile of (row, key head) pairs."""
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, head, present = (pair // KEYS).to(tl.int64), pair % KEYS, pair < rows * KEYS
    position = tl.load(positions + row, mask=present, other=0).to(tl.int64)
    slot = tl.load(slots + row, mask=present, other=0).to(tl.int64)
    page = tl.load(table + slot * table_stride + position // _PAGE, mask=present, other=0).to(tl.int64)
    at = tl.arange(0, PADDED)[None, :]
    inside = present[:, None] & (at < WIDTH)
    sources = qkv + row * qkv_stride + (QUERIES + head) * WIDTH
    keys = _rotated(sources, rotary + position * WIDTH, present, WIDTH, PADDED)
    values = tl.load(sources[:, None] + KEYS * WIDTH + at, mask=inside, other=0.0).to(tl.float32)
    targets = (pages + page * page_stride + (head * 2 * _PAGE + position % _PAGE) * WIDTH)[:, None] + at
    tl.store(targets, _finite(keys).to(pages.dtype.element_ty), mask=inside)
    tl.store(targets + _PAGE * WIDTH, _finite(values).to(pages.dtype.element_ty), mask=inside)


@triton.jit
def _held(places: tl.tensor, is_held: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, PADDED)[None, :]
    return tl.load(places[:, None] + at, mask=is_held[:, None] & (at < WIDTH), other=0.0)


@triton.jit
def _weighted(
    weights: tl.tensor, places: tl.tensor, is_held: tl.tensor, sums: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Triton gives each warp whole rows only of a result that is no wider than it is tall. So it may go in halves."""
    TILE: tl.constexpr = sums.shape[0]
    if sums.shape[1] == 2 * TILE:
        left, right = tl.split(tl.permute(tl.reshape(sums, (TILE, 2, TILE)), (0, 2, 1)))
        left = tl.dot(weights, _held(places, is_held, TILE, TILE), left)
        right = tl.dot(weights, _held(places + TILE, is_held, WIDTH - TILE, TILE), right)
        sums = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), sums.shape)
    else:
        sums = tl.dot(weights, _held(places, is_held, WIDTH, sums.shape[1]), sums)
    return sums


@triton.jit
def _key_places(
    table: tl.tensor,
    page_stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A step covers one page or two. Each page is looked up once, which is far less work than once a key."""
    offset, pages = tl.arange(0, STEP), table + first // _PAGE
    page = tl.load(pages)
    if STEP > _PAGE:
        page = tl.where(offset < _PAGE, page, tl.load(pages + 1, mask=first + _PAGE < end, other=0))
    return page.to(tl.int64) * page_stride + offset % _PAGE * WIDTH


@triton.jit
def _masked(scores: tl.tensor, limits: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """`limits` count from the step's first key."""
    key = tl.arange(0, scores.shape[1])[None, :]
    visible = key < limits[:, None]
    if WINDOW > 0:
        visible = visible & (key >= limits[:, None] - WINDOW)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _take_in(
    scores: tl.tensor,
    places: tl.tensor,
    is_held: tl.tensor,
    values: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a step's values to a partial. A query that sees none is scaled by exactly one, and gains zero."""
    new_top = tl.maximum(top, tl.max(scores, axis=1))
    weights, kept = tl.exp2(scores - new_top[:, None]), _weight_of(top, new_top)
    values = _weighted(weights.to(places.dtype.element_ty), places, is_held, values * kept[:, None], WIDTH)
    return values, total * kept + tl.sum(weights, axis=1), new_top


@triton.jit
def _no_partial(TILE: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.zeros((TILE, PADDED), tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.full((TILE,), _NO_SCORE, tl.float32),
    )


@triton.jit
def _weight_of(score: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.where(score == top, 1.0, tl.exp2(score - top))


@triton.jit
def _fold(
    values: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    more: tl.tensor,
    more_total: tl.tensor,
    more_top: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, more_top)
    old, new = _weight_of(top, new_top), _weight_of(more_top, new_top)
    return values * old[:, None] + more * new[:, None], total * old + more_total * new, new_top


@triton.jit
def _first_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else position * 0


@triton.jit
def _result(
    values: tl.tensor, total: tl.tensor, top: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * 1.4426950408889634 - top, 120.0))
    return values / total[:, None]


@triton.jit(do_not_specialize=["tiles", "segments", "block_rows"], do_not_specialize_on_alignment=["blocks"])
def attend(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
    block_rows: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WINDOW: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """The grid is (blocks * tiles, key heads, shares). A tile's rows are (token, query head) pairs.

    With `partials`, the shares take segments in turn, and leave their partials for `fold_segments`, in
    [blocks, `block_rows`, query heads, segments].
    """
    GROUP: tl.constexpr = QUERIES // KEYS
    SCALE: tl.constexpr = 1.4426950408889634 / WIDTH**0.5  # scores are kept in base 2
    block, first_pair, key_head = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE, tl.program_id(1)
    first_row, count = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    first_position = tl.load(positions + first_row)
    end = first_position + tl.minimum(count, (first_pair + TILE - 1) // GROUP + 1) if LENGTH == 0 else LENGTH
    lowest = _first_key(first_position + first_pair // GROUP, WINDOW)  # earlier keys' pages may be gone
    origin = (lowest // _SEGMENT + tl.program_id(2)) * _SEGMENT
    if (first_pair >= count * GROUP) | (origin >= end):
        return
    pair = first_pair + tl.arange(0, TILE)
    present = pair < count * GROUP
    row = (first_row + pair // GROUP).to(tl.int64)
    head = key_head * GROUP + pair % GROUP
    position = first_position + pair // GROUP
    limits = position + 1 if LENGTH == 0 else tl.full((TILE,), LENGTH, tl.int32)
    sources, angles = qkv + row * qkv_stride + head * WIDTH, rotary + position.to(tl.int64) * WIDTH
    queries = (_rotated(sources, angles, present, WIDTH, PADDED) * SCALE).to(pages.dtype.element_ty)
    head_pages = pages + key_head * (2 * _PAGE * WIDTH)
    own_table = table + tl.load(slots + first_row).to(tl.int64) * table_stride

    at = tl.arange(0, PADDED)[None, :]
    values, total, top = _no_partial(TILE, PADDED)
    for start in range(origin, end, tl.num_programs(2) * _SEGMENT):
        more, more_total, more_top = _no_partial(TILE, PADDED)
        for first in range(tl.maximum(start, lowest // STEP * STEP), tl.minimum(start + _SEGMENT, end), STEP):
            key = first + tl.arange(0, STEP)
            is_held = (key >= lowest) & (key < end) if WINDOW > 0 else key < end
            places = head_pages + _key_places(own_table, page_stride, first, end, STEP, WIDTH)
            scores = _masked(
                tl.dot(queries, tl.trans(_held(places, is_held, WIDTH, PADDED))), limits - first, WINDOW
            )
            more, more_total, more_top = _take_in(
                scores, places + _PAGE * WIDTH, is_held, more, more_total, more_top, WIDTH
            )
        if partials is None:
            values, total, top = _fold(values, total, top, more, more_total, more_top)
        else:
            index = ((block * block_rows + pair // GROUP) * QUERIES + head) * segments + start // _SEGMENT
            stored = partials + index.to(tl.int64) * (PADDED + _TOTALS)
            tl.store(stored[:, None] + at, more, mask=present[:, None])
            tl.store(stored + PADDED, more_total, mask=present)
            tl.store(stored + PADDED + 1, more_top, mask=present)
    if partials is None:
        targets = (out + row * out_stride + head * WIDTH)[:, None] + at
        result = _result(values, total, top, sinks, head)
        tl.store(targets, result.to(out.dtype.element_ty), mask=present[:, None] & (at < WIDTH))


@triton.jit(do_not_specialize=["segments", "block_rows"], do_not_specialize_on_alignment=["blocks"])
def fold_segments(
    partials: tl.tensor,
    segments: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (blocks * `block_rows`, tiles of query heads)."""
    place, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    block, offset = blocks + place // block_rows * 2, place % block_rows
    if offset >= tl.load(block + 1):
        return
    row, at = tl.load(block) + offset, tl.arange(0, PADDED)[None, :]
    firsts = partials + (place * QUERIES + tl.minimum(head, QUERIES - 1)) * segments * (PADDED + _TOTALS)
    values, total, top = _no_partial(TILE, PADDED)
    position = tl.load(positions + row)
    for segment in tl.range(_first_key(position, WINDOW) // _SEGMENT, position // _SEGMENT + 1, num_stages=4):
        places = firsts + segment * (PADDED + _TOTALS)
        more = tl.load(places[:, None] + at)
        more_total = tl.load(places + PADDED)
        more_top = tl.load(places + PADDED + 1)
        values, total, top = _fold(values, total, top, more, more_total, more_top)
    targets = (out + row * out_stride + head * WIDTH)[:, None] + at
    inside = (head < QUERIES)[:, None] & (at < WIDTH)
    result = _result(values, total, top, sinks, tl.minimum(head, QUERIES - 1))
    tl.store(targets, result.to(out.dtype.element_ty), mask=inside)
