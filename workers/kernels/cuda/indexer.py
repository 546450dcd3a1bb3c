"""Scoring a row's entries, and picking the best, without atomics.

A *place* counts the entries that are scored: all that the row sees, or those of its candidate blocks in order.
"""

import triton
import triton.language as tl

from tf_actor.workers.kernels.cuda.latents import shelved

_INFINITY, _HIGHEST_RANK = tl.constexpr(0x7F800000), tl.constexpr(0x7FFFFFFF)


@triton.jit
def _places(
    position: tl.tensor, RATIO: tl.constexpr, CANDIDATES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The last candidate is the newest block, which may be short."""
    seen = (position + 1) // RATIO
    if CANDIDATES:
        seen -= tl.maximum(tl.cdiv(seen, BLOCK) - CANDIDATES, 0) * BLOCK
    return seen


@triton.jit
def _entries(
    place: tl.tensor,
    present: tl.tensor,
    candidates: tl.tensor,
    candidates_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    if candidates is not None:
        own = candidates + tl.program_id(0).to(tl.int64) * candidates_stride
        place = tl.load(own + place // BLOCK, mask=present, other=0) * BLOCK + place % BLOCK
    return place


@triton.jit
def score(
    slots: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    candidates: tl.tensor,
    candidates_stride: tl.tensor,
    queries: tl.tensor,
    queries_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    RATIO: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, shares of their places). A place has the same spot in its step however many share."""
    row, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, WIDTH)[None, :]
    places = _places(tl.load(positions + row), RATIO, CANDIDATES, BLOCK)
    pages = table + tl.load(slots + row) * table_stride
    tile = tl.load(
        queries + row * queries_stride + head[:, None] * WIDTH + column, mask=head[:, None] < HEADS, other=0.0
    )
    weight = tl.load(weights + row * weights_stride + head, mask=head < HEADS, other=0.0)
    for first in range(tl.program_id(1) * STEP, places, tl.num_programs(1) * STEP):
        place = first + tl.arange(0, STEP)
        entry = _entries(place, place < places, candidates, candidates_stride, BLOCK)
        starts = shelved(keys, page_stride, pages, entry, place < places, RATIO, WIDTH)
        products = tl.dot(
            tl.load(starts[:, None] + column, mask=place[:, None] < places, other=0.0), tl.trans(tile)
        )
        total = tl.sum(tl.maximum(products, 0.0) * weight[None, :], axis=1)
        tl.store(out + row * out_stride + place, total, mask=place < places)


@triton.jit
def _ranks(
    scores: tl.tensor, unit: tl.tensor, places: tl.tensor, SIZE: tl.constexpr, NEWEST: tl.constexpr
) -> tl.tensor:
    """Each block's best score, as a whole number in the same order. Both zeros are one, and a NaN is some number."""
    place = unit[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    bits = tl.load(scores + place, mask=place < places, other=0.0).to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & _HIGHEST_RANK, _INFINITY)
    ranks = tl.max(
        tl.where(place < places, tl.where(bits < 0, -magnitude, magnitude), -_HIGHEST_RANK), axis=1
    )
    if NEWEST:
        ranks = tl.where(unit == tl.cdiv(places, SIZE) - 1, _HIGHEST_RANK, ranks)
    return ranks


@triton.jit
def _listed(ranks: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(ranks + place, mask=place < count, other=-_HIGHEST_RANK)


@triton.jit
def _least_of_best(
    firsts: tl.tensor, ranks: tl.tensor, count: tl.tensor, MOST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank from which on lie the best `MOST` of so many, and how many of those tie with it. Found bit by bit.

    The first step of `ranks` is given, so that a short list stays in registers.
    """
    STEP: tl.constexpr = firsts.shape[0]
    least, above = tl.full((), -_HIGHEST_RANK - 1, tl.int32), tl.full((), 0, tl.int32)
    bit = tl.where(count > MOST, 31, -1)
    while bit >= 0:
        floor = least ^ (1 << bit)
        counts = (firsts >= floor).to(tl.int32)
        for first in range(STEP, count, STEP):
            counts += (_listed(ranks, first + tl.arange(0, STEP), count) >= floor).to(tl.int32)
        reached = tl.sum(counts)
        least, above = tl.where(reached >= MOST, floor, least), tl.where(reached < MOST, reached, above)
        bit = tl.where(reached == MOST, -1, bit - 1)
    return least, MOST - above


@triton.jit
def _take(
    ranks: tl.tensor, present: tl.tensor, least: tl.tensor, ties: tl.tensor, taken: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step of taking all above `least` and its first `ties`. Returns which, their places, and both counts anew."""
    is_tie, is_above = present & (ranks == least), present & (ranks > least)
    both = is_tie.to(tl.int32) << 16 | is_above.to(tl.int32)  # so that one scan counts each
    so_far, total = tl.cumsum(both), tl.sum(both)
    places = taken + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties) - 1
    is_taken, tied = is_above | (is_tie & (so_far >> 16 <= ties)), tl.minimum(total >> 16, ties)
    return is_taken, places, ties - tied, taken + (total & 0xFFFF) + tied


@triton.jit
def pick(
    positions: tl.tensor,
    candidates: tl.tensor,
    candidates_stride: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    shortlists: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    RATIO: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST: tl.constexpr,
    SIZE: tl.constexpr,
    NEWEST: tl.constexpr,
    STEP: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """A program takes a row, and picks from a shortlist of ranks and their units: [2, `ROOM`].

    Laid out in steps, the row has columns. Those whose tops are the best `MOST` bound what can be picked, and only
    they hold anything above that bound. So the shortlist needs room for that many columns, and for `MOST` ties.
    """
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, STEP)
    own, places = scores + row * scores_stride, _places(tl.load(positions + row), RATIO, CANDIDATES, BLOCK)
    units, listed = tl.cdiv(places, SIZE), shortlists + row * 2 * ROOM
    tops = tl.full((STEP,), -_HIGHEST_RANK, tl.int32)
    for first in range(0, units, STEP):
        tops = tl.maximum(tops, _ranks(own, first + column, places, SIZE, NEWEST))
    bound, _ = _least_of_best(tops, listed, tl.minimum(units, STEP), MOST)
    ties, count = tl.full((), MOST, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, units, STEP):
        ranks = _ranks(own, first + column, places, SIZE, NEWEST)
        is_taken, at, ties, count = _take(ranks, first + column < units, bound, ties, count)
        tl.store(listed + at, ranks, mask=is_taken)
        tl.store(listed + ROOM + at, first + column, mask=is_taken)
    tl.debug_barrier()

    least, ties = _least_of_best(_listed(listed, column, count), listed, count, MOST)
    written = tl.full((), 0, tl.int32)
    for first in range(0, count, STEP):
        place = first + column
        is_taken, at, ties, written = _take(
            _listed(listed, place, count), place < count, least, ties, written
        )
        unit = tl.load(listed + ROOM + place, mask=is_taken, other=0)
        entry = _entries(unit, is_taken, candidates, candidates_stride, BLOCK)
        tl.store(out + row * out_stride + at, entry, mask=is_taken)
