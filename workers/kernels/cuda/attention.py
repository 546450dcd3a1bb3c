"""Paged attention. Prefill and decode run the same loop, over the same steps of keys, which `storing` lays out.

Each segment of keys gives a query a *partial*: weighted values, their weights' sum, and the top score that the
weights are relative to. Partials fold left to right: in `attend` as it goes, or in `fold_segments` once programs
have shared them out.

Segments lie at absolute positions, and each is one unit longer than the last. So a short context still spreads over
many programs, while a long one has few partials to store and fold.
"""

from math import isqrt

import triton
import triton.language as tl

from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.workers.kernels.cuda.storing import FP8_FACTOR, finite, rotated

SEGMENT_UNIT = 128
"""The first segment has two of these, the next three, and so on. Every step's length divides it."""
BAND_ROWS = 512
"""The partials of up to this many rows are held at once, however long their contexts are."""
TOTALS_FLOATS = 4
"""What follows a stored partial's values: the sum, the top score, and padding to 16 bytes."""

_PAGE, _BAND_ROWS = tl.constexpr(PAGE_TOKENS), tl.constexpr(BAND_ROWS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_UNIT = tl.constexpr(SEGMENT_UNIT)
_TOTALS = tl.constexpr(TOTALS_FLOATS)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that differences of it are never NaN


def count_segments(tokens: int) -> int:
    return (isqrt((tokens - 1) // SEGMENT_UNIT * 8 + 9) - 1) // 2


@triton.jit
def _segment_of(position: tl.tensor) -> tl.tensor:
    return (tl.sqrt_rn((position // _UNIT * 8 + 9).to(tl.float32)).to(tl.int32) - 3) // 2


@triton.jit
def _start_of(segment: tl.tensor) -> tl.tensor:
    return segment * (segment + 3) // 2 * _UNIT


@triton.jit
def _scale_of(scales: tl.tensor, SIDE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Return what the keys (0) or values (1) that `_held` gives this program must be multiplied by."""
    return 1.0 if scales is None else tl.load(scales + tl.program_id(0) % KEYS * 2 + SIDE) * FP8_FACTOR


@triton.jit
def _held(places: tl.tensor, is_held: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, PADDED)[None, :]
    held = tl.load(places[:, None] + at, mask=is_held[:, None] & (at < WIDTH), other=0)
    if held.dtype == tl.int8:  # sign extension takes a code's top bit to the float16's
        held = (held.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
    return held


@triton.jit
def _weighted(
    weights: tl.tensor,
    places: tl.tensor,
    is_held: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    WARP_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Triton gives a lone warp whole rows only of a result no wider than it is tall. So it may go in halves."""
    TILE: tl.constexpr = sums.shape[0]
    if not WARP_GROUPS and sums.shape[1] == 2 * TILE:
        left, right = tl.split(tl.permute(tl.reshape(sums, (TILE, 2, TILE)), (0, 2, 1)))
        left = tl.dot(weights, _held(places, is_held, TILE, TILE), left)
        right = tl.dot(weights, _held(places + TILE, is_held, WIDTH - TILE, TILE), right)
        sums = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), sums.shape)
    else:
        sums = tl.dot(weights, _held(places, is_held, WIDTH, sums.shape[1]), sums)
    return sums


@triton.jit
def _pages_from(table: tl.tensor, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A step covers one page or two. Each is looked up once, which is far less work than once a key."""
    page, last = first // _PAGE, (end - 1) // _PAGE
    return tl.load(table + tl.minimum(page, last)), tl.load(table + tl.minimum(page + 1, last))


@triton.jit
def _key_places(
    pages: tl.tuple, page_stride: tl.tensor, STEP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    offset = tl.arange(0, STEP)
    starts = tl.where(
        offset < _PAGE, pages[0].to(tl.int64) * page_stride, pages[1].to(tl.int64) * page_stride
    )
    return starts + offset % _PAGE * WIDTH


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
    WARP_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a step's values to a partial. A query that sees none is scaled by exactly one, and gains zero."""
    new_top = tl.maximum(top, tl.max(scores, axis=1))
    weights, kept = tl.exp2(scores - new_top[:, None]), _weight_of(top, new_top)
    values = _weighted(
        weights.to(tl.float16 if places.dtype.element_ty == tl.int8 else tl.bfloat16),
        places,
        is_held,
        values * kept[:, None],
        WIDTH,
        WARP_GROUPS,
    )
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
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - top, 120.0))
    return values * (1 / total)[:, None]


@triton.jit
def _partial_of(
    queries: tl.tensor,
    first_limit: tl.tensor,
    limits: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    WARP_GROUPS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of the keys from `start` to `end`. Each query sees those before its limit, of which the first is the lowest."""
    values, total, top = _no_partial(queries.shape[0], queries.shape[1])
    # Pages are looked up a step ahead. Otherwise Triton spends half of its pipeline's stages on that.
    ahead = _pages_from(table, start // STEP * STEP, end)
    for step in range(start // STEP, tl.cdiv(end, STEP)):
        first, key = step * STEP, step * STEP + tl.arange(0, STEP)
        is_held = (key >= start) & (key < end) if WINDOW > 0 else key < end
        places = pages + _key_places(ahead, page_stride, STEP, WIDTH)
        ahead = _pages_from(table, first + STEP, end)
        scores = tl.dot(queries, tl.trans(_held(places, is_held, WIDTH, queries.shape[1])))
        # Without warp groups, this branch would make Triton spread a row's scores over several warps.
        if WINDOW > 0 or not WARP_GROUPS or first + STEP > first_limit:
            scores = _masked(scores, limits - first, WINDOW)
        values, total, top = _take_in(
            scores, places + _PAGE * WIDTH, is_held, values, total, top, WIDTH, WARP_GROUPS
        )
    return values, total, top


@triton.jit
def _queries(
    heads: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    scales: tl.tensor,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Scaled so that scores are in base 2. An FP8 cache is multiplied in float16, which its bits are nearer to."""
    queries = rotated(heads, rotary, positions, present, WIDTH, PADDED) * (
        _LOG2_E / WIDTH**0.5 * _scale_of(scales, 0, KEYS)
    )
    return queries.to(tl.bfloat16) if scales is None else finite(queries).to(tl.float16)


@triton.jit
def _store_partial(
    partials: tl.tensor,
    index: tl.tensor,
    present: tl.tensor,
    values: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
) -> None:
    PADDED: tl.constexpr = values.shape[1]
    stored = partials + index.to(tl.int64) * (PADDED + _TOTALS)
    tl.store(stored[:, None] + tl.arange(0, PADDED)[None, :], values, mask=present[:, None])
    tl.store(stored + PADDED, total, mask=present)
    tl.store(stored + PADDED + 1, top, mask=present)


@triton.jit(do_not_specialize=["tiles", "segments", "length"], do_not_specialize_on_alignment=["blocks"])
def attend(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WARP_GROUPS: tl.constexpr,
    WINDOW: tl.constexpr,
    SEES_ALL: tl.constexpr,
) -> None:
    """The grid is (blocks * tiles * key heads, shares). A tile's rows are (token, query head) pairs.

    With `segments`, the shares take those in turn, and leave them in `partials`: [rows, query heads, `segments`].
    """
    GROUP: tl.constexpr = QUERIES // KEYS
    # Later rows and later segments take longer, so they start first.
    tile, key_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // KEYS, tl.program_id(0) % KEYS
    block, first_pair = blocks + tile // tiles * 2, tile % tiles * TILE
    first_row, count, band_row = tl.load(block), tl.load(block + 1), tl.load(blocks)
    first_position, slot = tl.load(positions + first_row), tl.load(slots + first_row)
    pair = first_pair + tl.arange(0, TILE)
    position = first_position + pair // GROUP
    if SEES_ALL:
        end, limits = length, tl.zeros((TILE,), tl.int32) + length
        first_limit = end
    else:
        end, limits = first_position + tl.minimum(count, (first_pair + TILE - 1) // GROUP + 1), position + 1
        first_limit = first_position + first_pair // GROUP + 1
    lowest = _first_key(first_limit - 1, WINDOW)  # earlier keys' pages may be gone
    first_segment, last_segment = _segment_of(lowest), _segment_of(end - 1)
    if (first_pair >= count * GROUP) | (first_segment + tl.program_id(1) > last_segment):
        return
    present, row = pair < count * GROUP, (first_row + pair // GROUP).to(tl.int64)
    head, at = key_head * GROUP + pair % GROUP, tl.arange(0, PADDED)[None, :]
    sources = qkv + row * qkv_stride + head * WIDTH
    targets, inside = (out + row * out_stride + head * WIDTH)[:, None] + at, present[:, None] & (at < WIDTH)
    # Only what comes straight from a load does Triton leave in shared memory, where warp groups read it fastest.
    queries = _queries(sources, rotary, position, present, scales, KEYS, WIDTH, PADDED)
    kept = targets.to(tl.pointer_type(queries.dtype))
    tl.store(kept, queries, mask=inside)
    tl.debug_barrier()
    queries = tl.load(kept, mask=inside, other=0.0)
    own = pages + key_head * (2 * _PAGE * WIDTH), page_stride, table + slot.to(tl.int64) * table_stride

    values, total, top = _no_partial(TILE, PADDED)
    # Addresses that were worked out before this loop would take registers from the inner one.
    for turn in tl.range(
        tl.program_id(1), last_segment + 1 - first_segment, tl.num_programs(1), disable_licm=True
    ):
        segment = tl.where(segments > 0, last_segment - turn, first_segment + turn)
        start, stop = tl.maximum(_start_of(segment), lowest), tl.minimum(_start_of(segment + 1), end)
        weighted, weights, score = _partial_of(
            queries, first_limit, limits, *own, start, stop, WIDTH, STEP, WARP_GROUPS, WINDOW
        )
        partial = weighted * _scale_of(scales, 1, KEYS), weights, score
        if segments > 0:
            _store_partial(
                partials, ((row - band_row) * QUERIES + head) * segments + segment, present, *partial
            )
        else:
            values, total, top = _fold(values, total, top, *partial)
    if segments == 0:
        tl.store(targets, _result(values, total, top, sinks, head).to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["first_row", "rows", "segments"])
def attend_decoding(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    WARP_GROUPS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """`attend` for up to `BAND_ROWS` rows that have a block each. The grid is (tiles * key heads, shares).

    The shares take all the rows' segments in turn, so one grid serves any mix of long and short contexts.
    """
    GROUP: tl.constexpr = QUERIES // KEYS
    offsets = tl.arange(0, _BAND_ROWS)
    all_positions = tl.load(positions + first_row + offsets, mask=offsets < rows, other=0)
    counts = _segment_of(all_positions) + 1 - _segment_of(_first_key(all_positions, WINDOW))
    ends = tl.cumsum(tl.where(offsets < rows, counts, 0))
    key_head, pair = tl.program_id(0) % KEYS, tl.program_id(0) // KEYS * TILE + tl.arange(0, TILE)
    head, present = key_head * GROUP + pair, pair < GROUP
    for turn in range(tl.program_id(1), tl.max(ends), tl.num_programs(1)):
        offset, earlier = tl.sum((ends <= turn).to(tl.int32)), tl.max(tl.where(ends <= turn, ends, 0))
        row = (first_row + offset).to(tl.int64)
        position, slot = tl.load(positions + row), tl.load(slots + row)
        segment, limits = _segment_of(position) - (turn - earlier), tl.full((TILE,), position + 1, tl.int32)
        sources = qkv + row * qkv_stride + head * WIDTH
        queries = _queries(sources, rotary, limits - 1, present, scales, KEYS, WIDTH, PADDED)
        own = pages + key_head * (2 * _PAGE * WIDTH), page_stride, table + slot.to(tl.int64) * table_stride
        start = tl.maximum(_start_of(segment), _first_key(position, WINDOW))
        stop = tl.minimum(_start_of(segment + 1), position + 1)
        weighted, weights, score = _partial_of(
            queries, position + 1, limits, *own, start, stop, WIDTH, STEP, WARP_GROUPS, WINDOW
        )
        partial = weighted * _scale_of(scales, 1, KEYS), weights, score
        _store_partial(partials, (offset * QUERIES + head) * segments + segment, present, *partial)


@triton.jit(do_not_specialize=["segments", "block_rows"], do_not_specialize_on_alignment=["blocks"])
def fold_segments(
    positions: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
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
    block, offset = blocks + tl.program_id(0) // block_rows * 2, tl.program_id(0) % block_rows
    row, band_row = (tl.load(block) + offset).to(tl.int64), tl.load(blocks)
    if offset >= tl.load(block + 1):
        return
    head, at = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    firsts = partials + ((row - band_row) * QUERIES + tl.minimum(head, QUERIES - 1)) * segments * (
        PADDED + _TOTALS
    )
    values, total, top = _no_partial(TILE, PADDED)
    position = tl.load(positions + row)
    for segment in tl.range(
        _segment_of(_first_key(position, WINDOW)), _segment_of(position) + 1, num_stages=6
    ):
        places = firsts + segment * (PADDED + _TOTALS)
        more = tl.load(places[:, None] + at), tl.load(places + PADDED), tl.load(places + PADDED + 1)
        values, total, top = _fold(values, total, top, *more)
    targets = (out + row * out_stride + head * WIDTH)[:, None] + at
    inside = (head < QUERIES)[:, None] & (at < WIDTH)
    result = _result(values, total, top, sinks, tl.minimum(head, QUERIES - 1))
    tl.store(targets, result.to(out.dtype.element_ty), mask=inside)
