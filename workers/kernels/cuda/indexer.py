"""Scoring a row's entries, and picking the best, without atomics.

A *place* counts the entries that are scored: all that the row sees, or those of its candidate blocks in order.
"""

import triton
import triton.language as tl

from tf_actor.workers.kernels.cuda.latents import shelved

_DIGIT_BITS, _DIGITS = tl.constexpr(4), tl.constexpr(16)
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
def pick(
    positions: tl.tensor,
    candidates: tl.tensor,
    candidates_stride: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    RATIO: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST: tl.constexpr,
    SIZE: tl.constexpr,
    NEWEST: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes a row. It finds the lowest rank that is picked digit by digit, and then walks the row once."""
    row, digit = tl.program_id(0).to(tl.int64), tl.arange(0, _DIGITS)
    own, places = scores + row * scores_stride, _places(tl.load(positions + row), RATIO, CANDIDATES, BLOCK)
    units = tl.cdiv(places, SIZE)
    least, above = tl.full((), -_HIGHEST_RANK - 1, tl.int64), tl.full((), 0, tl.int32)
    for turn in range(tl.where(units > MOST, 32 // _DIGIT_BITS, 0)):
        floors = least + (digit.to(tl.int64) << (32 - _DIGIT_BITS * (turn + 1)))
        counts = tl.zeros((_DIGITS, STEP), tl.int32)
        for first in range(0, units, STEP):
            ranks = _ranks(own, first + tl.arange(0, STEP), places, SIZE, NEWEST)
            counts += (ranks[None, :] >= floors.to(tl.int32)[:, None]).to(tl.int32)
        reached = tl.sum(counts, axis=1)
        least = tl.max(tl.where(reached >= MOST, floors, least))
        above = tl.maximum(above, tl.max(tl.where(reached < MOST, reached, 0)))

    ties, written = MOST - above, tl.full((), 0, tl.int32)
    for first in range(0, units, STEP):
        unit = first + tl.arange(0, STEP)
        ranks = _ranks(own, unit, places, SIZE, NEWEST)
        is_tie = (ranks == least).to(tl.int32)
        is_picked = (unit < units) & ((ranks > least) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties)))
        target = out + row * out_stride + written + tl.cumsum(is_picked.to(tl.int32)) - 1
        tl.store(target, _entries(unit, is_picked, candidates, candidates_stride, BLOCK), mask=is_picked)
        ties, written = ties - tl.sum(is_tie), written + tl.sum(is_picked.to(tl.int32))
