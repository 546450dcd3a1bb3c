"""Taking rows to their experts and back, without atomics. A row's choice and its sum depend on that row alone."""

import triton
import triton.language as tl

_EXTREME = tl.constexpr(1e38)
_NONE = tl.constexpr(-1)
"""The expert of a padding row's pairs, and so their place. No weights are read for them."""


# Alignment decides how a row is spread over threads, and so the order of its sum. Hence one variant for all.
@triton.jit(
    do_not_specialize=["scores_stride"], do_not_specialize_on_alignment=["scores", "scores_stride", "factors"]
)
def choose(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    live: tl.tensor,
    CHOSEN: tl.constexpr,
    AMONG_ALL: tl.constexpr,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes a row. Even a row of NaN gets experts that exist, each once."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(scores + row * scores_stride + expert, mask=expert < WIDTH, other=0.0)
    values = tl.where(values > -_EXTREME, tl.minimum(values, _EXTREME), -_EXTREME)
    values = tl.where(expert < WIDTH, values, float("-inf"))
    shares, rank = tl.exp(values - tl.max(values)), tl.full((PADDED,), CHOSEN, tl.int32)
    for turn in range(CHOSEN):
        best = tl.min(tl.where(values == tl.max(values), expert, PADDED))
        rank, values = tl.where(expert == best, turn, rank), tl.where(expert == best, float("-inf"), values)
    total = tl.sum(shares if AMONG_ALL else tl.where(rank < CHOSEN, shares, 0.0))
    tl.store(choices + row * CHOSEN + rank, tl.where(row < tl.load(live), expert, _NONE), mask=rank < CHOSEN)
    shares /= total
    if factors is not None:
        shares *= tl.load(factors + expert, mask=rank < CHOSEN, other=0.0)
    tl.store(weights + row * CHOSEN + rank, shares, mask=rank < CHOSEN)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The logarithm is too coarse near one."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))


@triton.jit
def steer(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    live: tl.tensor,
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    scale: tl.tensor,
    bias: tl.tensor,
    by_token: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """DeepSeek's `choose`. Its sums across threads have one term that is not zero, and so no order."""
    SCORED: tl.constexpr = CHOSEN - SHARED
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    shares = tl.sqrt(
        _softplus(tl.load(scores + row * scores_stride + expert, mask=expert < WIDTH, other=0.0))
    )
    if by_token is None:
        merits = shares + tl.load(bias + expert, mask=expert < WIDTH, other=0.0)
        merits = tl.where(expert < WIDTH, tl.where(merits > -_EXTREME, merits, -_EXTREME), float("-inf"))
    else:
        token = tl.load(tokens + tl.load(slots + row).to(tl.int64) * tokens_stride + tl.load(positions + row))
    taken, total, picked = tl.zeros((PADDED,), tl.float32), 1e-20, tl.full((PADDED,), WIDTH, tl.int32)
    for rank in tl.static_range(SCORED):
        if by_token is None:
            best = tl.min(tl.where(merits == tl.max(merits), expert, PADDED))
            merits = tl.where(expert == best, float("-inf"), merits)
        else:
            best = tl.load(by_token + token * SCORED + rank)
        share = tl.sum(tl.where(expert == best, shares, 0.0))
        taken, total = tl.where(expert == rank, share, taken), total + share
        picked = tl.where(expert == rank, best, picked)
    pair, is_pair = row * CHOSEN + expert, expert < CHOSEN
    tl.store(choices + pair, tl.where(row < tl.load(live), picked, _NONE), mask=is_pair)
    tl.store(weights + pair, tl.where(expert < SCORED, taken / total * scale, 1.0), mask=is_pair)


@triton.jit
def _first_block(expert: tl.tensor, start: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """`most_expert_blocks` of the pairs before an expert's, which needs no count for each earlier expert."""
    return tl.minimum(start, expert + start // BLOCK_ROWS)


@triton.jit(do_not_specialize=["pairs", "block_count"])
def arrange(
    choices: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    sources: tl.tensor,
    blocks: tl.tensor,
    block_count: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A counting sort. A program counts the pairs that lie before its expert's, and then places its own."""
    own, earlier = tl.program_id(0), tl.zeros((STEP,), tl.int32)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        choice = tl.load(choices + pair, mask=pair < pairs, other=own)
        earlier += ((choice != _NONE) & (choice < own)).to(tl.int32)
        tl.store(places + pair, _NONE, mask=(choice == _NONE) & (own == 0))
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        is_own = tl.load(choices + pair, mask=pair < pairs, other=_NONE) == own
        place = end + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(places + pair, place, mask=is_own)
        tl.store(sources + place, pair // CHOSEN, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    first_block, is_last = _first_block(own, start, BLOCK_ROWS), own == tl.num_programs(0) - 1
    for block in range(first_block, tl.where(is_last, block_count, _first_block(own + 1, end, BLOCK_ROWS))):
        first_pair = start + (block - first_block) * BLOCK_ROWS
        tl.store(blocks + 3 * block, first_pair)
        tl.store(blocks + 3 * block + 1, tl.minimum(tl.maximum(end - first_pair, 0), BLOCK_ROWS))
        tl.store(blocks + 3 * block + 2, own)


@triton.jit
def combine(
    pairs: tl.tensor,
    pairs_part_stride: tl.tensor,
    pairs_stride: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_part_stride: tl.tensor,
    out_stride: tl.tensor,
    CHOSEN: tl.constexpr,
    ADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, steps of columns, parts)."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    part, inside, total = tl.program_id(2).to(tl.int64), column < WIDTH, tl.zeros((STEP,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        place = tl.load(places + row * CHOSEN + rank).to(tl.int64)
        own = pairs + part * pairs_part_stride + place * pairs_stride + column
        values = tl.load(own, mask=inside & (place != _NONE), other=0.0)
        total += tl.load(weights + row * CHOSEN + rank) * values.to(tl.float32)
    targets = out + part * out_part_stride + row * out_stride + column
    if ADDING:
        total += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, total.to(out.dtype.element_ty), mask=inside)
