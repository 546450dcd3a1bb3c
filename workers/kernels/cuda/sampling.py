"""Drawing a token on the device. The method and the noise are the CPU kernel's: a floor, then an exponential race.

Four kernels run in turn. `adjust` and `race` give a program to each block of a row's vocabulary, and leave a summary
of it. `find_floor` and `conclude` give one to each row.
"""

import triton
import triton.language as tl

from tf_actor.protocol.messages.generation import MAX_STOP_TOKENS
from tf_actor.workers.kernels.interface import Real, Whole

_REALS, _WHOLES, _STOP_ROOM = tl.constexpr(len(Real)), tl.constexpr(len(Whole)), tl.constexpr(MAX_STOP_TOKENS)
_TEMPERATURE = tl.constexpr(Real.TEMPERATURE.value)
_TOP_P = tl.constexpr(Real.TOP_P.value)
_MIN_P = tl.constexpr(Real.MIN_P.value)
_PRESENCE = tl.constexpr(Real.PRESENCE_PENALTY.value)
_FREQUENCY = tl.constexpr(Real.FREQUENCY_PENALTY.value)
_REPETITION = tl.constexpr(Real.REPETITION_PENALTY.value)
_SEED = tl.constexpr(Whole.SEED.value)
_TOP_K = tl.constexpr(Whole.TOP_K.value)
_TOP_LOGPROBS = tl.constexpr(Whole.TOP_LOGPROBS.value)
_ADJUSTED = tl.constexpr(Whole.ADJUSTED.value)
_STOP_TOKENS = tl.constexpr(Whole.STOP_TOKENS.value)
_FIRST_STOP = tl.constexpr(Whole.FIRST_STOP.value)
_FIRST_DRAW = tl.constexpr(Whole.FIRST_DRAW.value)
_MASKED = tl.constexpr(Whole.MASKED.value)
_COUNTED = tl.constexpr(Whole.COUNTED.value)

SUMMARY_FIELDS = 6
SHORTLIST_BLOCKS = 4

# Each field of a summary has a number for every block, but the floor, which has one for the row.
_TOP_LOGIT, _MASS, _TOP_SCORE, _FLOOR, _SPEED, _FASTEST = map(tl.constexpr, range(SUMMARY_FIELDS))
_FIELDS, _SHORTLIST_BLOCKS = tl.constexpr(SUMMARY_FIELDS), tl.constexpr(SHORTLIST_BLOCKS)
_LOWEST = tl.constexpr(float("-inf"))
_LARGEST_SCORE = tl.constexpr(1e38)
_COLDEST = tl.constexpr(1e-30)  # below this a GPU's division would meet a denormal
_INFINITY_BITS = tl.constexpr(0x7F800000)
_STEP = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _read(scores: tl.tensor, token: tl.tensor, count: tl.tensor) -> tl.tensor:
    """NaN and what lies past `count` read as -inf, and +inf as a large number."""
    values = tl.load(scores + token, mask=token < count, other=_LOWEST)
    return tl.where(values == values, tl.minimum(values, _LARGEST_SCORE), _LOWEST)


@triton.jit
def _best_after(
    scores: tl.tensor, last: tl.tensor, last_token: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next in order of falling score, with ties by rising token. Token 0 if there is none."""
    tops, tokens = tl.full((BLOCK,), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        token = first + tl.arange(0, BLOCK)
        values = _read(scores, token, VOCABULARY)
        better = ((values < last) | ((values == last) & (token > last_token))) & (values > tops)
        tops, tokens = tl.where(better, values, tops), tl.where(better, token, tokens)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, tokens, VOCABULARY))


@triton.jit
def _mass_from(
    scores: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight, or the number, of the tokens that score at least `floor`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        values = _read(scores, first + tl.arange(0, BLOCK), count)
        sums += tl.where(values >= floor, tl.exp((values - top) * sharpness) if WEIGHTED else 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _nth_float(order: tl.tensor) -> tl.tensor:
    """The floats in rising order, with zero at 0."""
    size = tl.abs(order).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def _highest_floor(
    scores: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A score from which on the tokens' mass is at least `wanted`, and which keeps no more than it must."""
    low, high = tl.full((), -_INFINITY_BITS, tl.int64), tl.full((), _INFINITY_BITS, tl.int64)
    while high - low > 1:
        middle = low + (high - low) // 2
        mass = _mass_from(scores, count, _nth_float(middle), top, sharpness, WEIGHTED, BLOCK)
        low, high = tl.where(mass >= wanted, middle, low), tl.where(mass > wanted, high, middle)
    return _nth_float(low)


@triton.jit
def _drop_surplus(
    scores: tl.tensor, count: tl.tensor, floor: tl.tensor, kept: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Drop scores that equal `floor` until only `kept` reach it. Ties go to the lowest token."""
    surplus = _mass_from(scores, count, floor, 0.0, 0.0, False, BLOCK) - kept
    for block in range(0, tl.cdiv(count, BLOCK)):
        token = ((count - 1) // BLOCK - block) * BLOCK + tl.arange(0, BLOCK)
        tied = tl.where(_read(scores, token, count) == floor, 1.0, 0.0)
        surplus -= tl.sum(tied)
        dropped = (tied > 0) & (tied - tl.cumsum(tied) <= surplus)
        tl.debug_barrier()
        tl.store(scores + token, _LOWEST, mask=dropped & (token < count))
    tl.debug_barrier()


@triton.jit
def _below_top_k(
    scores: tl.tensor, room: tl.tensor, kept: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A score that `kept` tokens reach, and seldom many more: so many of a block's columns have a token that does."""
    column, tops = tl.arange(0, BLOCK), tl.full((BLOCK,), _LOWEST, tl.float32)
    for first in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        tops = tl.maximum(tops, _read(scores, first + column, VOCABULARY))
    tl.store(room + column, tops)
    tl.debug_barrier()
    return _highest_floor(room, tl.full((), BLOCK, tl.int32), kept, 0.0, 0.0, False, BLOCK)


@triton.jit
def _shortlist(
    scores: tl.tensor, room: tl.tensor, least: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Copy the scores that reach `least` to `room`, in order. Return them and their count, or all if they overflow."""
    count, column = tl.full((), 0, tl.int32), tl.arange(0, BLOCK)
    for first in range(0, VOCABULARY, BLOCK):
        values = _read(scores, first + column, VOCABULARY)
        listed = ((values >= least) & (values > _LOWEST)).to(tl.int32)
        place = count + tl.cumsum(listed) - 1
        tl.store(room + place, values, mask=(listed > 0) & (place < _SHORTLIST_BLOCKS * BLOCK))
        count += tl.sum(listed)
    tl.debug_barrier()
    if count > _SHORTLIST_BLOCKS * BLOCK:
        room, count = scores, tl.full((), VOCABULARY, tl.int32)
    return room, count


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    value = (value ^ (value >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    value = (value ^ (value >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return value ^ (value >> 31)


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Exponentially distributed."""
    step = tl.full((), _STEP, tl.uint64)
    key = _mix(_mix(seed.to(tl.uint64, bitcast=True) + step) + position.to(tl.uint64) * step)
    uniform = ((_mix(key + token.to(tl.uint64) * step) >> 12).to(tl.float32) + 0.5) * 2.220446049250313e-16
    series = uniform * (1.0 + uniform * (0.5 + uniform / 3.0))  # where 1 - uniform would lose its digits
    return tl.where(uniform < 0.01, series, -tl.log(tl.maximum(1.0 - uniform, 1e-8)))


@triton.jit
def _adjusted(values: tl.tensor, bias: tl.tensor, counts: tl.tensor, reals: tl.tensor) -> tl.tensor:
    repetition, generated = tl.load(reals + _REPETITION), counts // 2
    values += bias
    seen = tl.where(values > 0, values / repetition, values * repetition)
    seen -= tl.where(generated > 0, tl.load(reals + _PRESENCE) + tl.load(reals + _FREQUENCY) * generated, 0.0)
    return tl.where(counts > 0, tl.minimum(tl.maximum(seen, -_LARGEST_SCORE), _LARGEST_SCORE), values)


@triton.jit
def _own_row(
    sampled_rows: tl.tensor, slots: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's number among the sampled rows, its slot, and the position of the token that it draws."""
    item = tl.program_id(0).to(tl.int64)
    row = tl.load(sampled_rows + item)
    return item, tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1


@triton.jit
def _field(
    summary: tl.tensor,
    FIELD: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    block = tl.arange(0, BLOCKS)
    return tl.load(summary + FIELD * BLOCKS + block, mask=block * BLOCK < VOCABULARY, other=_LOWEST)


# Alignment decides how a row is spread over threads, and so the order of its sums. Hence one variant for all.
@triton.jit(
    do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["all_logits", "logits_stride"]
)
def adjust(
    sampled_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    all_reals: tl.tensor,
    all_wholes: tl.tensor,
    summaries: tl.tensor,
    all_scores: tl.tensor,
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    all_bias: tl.tensor,
    all_counts: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    stop_tokens: tl.tensor,
    all_allowed: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Turn logits into scores, by the request's bias, penalties and masks. `BLOCKS` is padded to a power of two."""
    item, slot, position = _own_row(sampled_rows, slots, positions)
    reals, wholes = all_reals + slot * _REALS, all_wholes + slot * _WHOLES
    summary = summaries + item * _FIELDS * BLOCKS + tl.program_id(1)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values, inside = _read(all_logits + item * logits_stride, token, VOCABULARY), token < VOCABULARY
    top = tl.max(values)
    tl.store(summary + _TOP_LOGIT * BLOCKS, top)
    tl.store(summary + _MASS * BLOCKS, tl.sum(tl.where(values > _LOWEST, tl.exp(values - top), 0.0)))
    if tl.load(wholes + _ADJUSTED) != 0:
        bias = tl.load(all_bias + slot * VOCABULARY + token, mask=inside, other=0.0)
        counts = tl.load(all_counts + slot * VOCABULARY + token, mask=inside, other=0)
        for at in range(tl.load(wholes + _COUNTED).to(tl.int32), position):
            counts += tl.where(token == tl.load(tokens + slot * tokens_stride + at), 2, 0)
        values = _adjusted(values, bias, counts, reals)
    if tl.load(wholes + _MASKED) != 0:
        words = tl.load(all_allowed + item * ((VOCABULARY + 31) // 32) + token // 32, mask=inside, other=0)
        values = tl.where((words >> (token % 32)) & 1 != 0, values, _LOWEST)
    if position < tl.load(wholes + _FIRST_STOP):
        for stop in range(tl.load(wholes + _STOP_TOKENS).to(tl.int32)):
            values = tl.where(token == tl.load(stop_tokens + slot * _STOP_ROOM + stop), _LOWEST, values)
    values = tl.where(values == values, tl.minimum(values, _LARGEST_SCORE), _LOWEST)
    tl.store(all_scores + item * VOCABULARY + token, values, mask=inside)
    tl.store(summary + _TOP_SCORE * BLOCKS, tl.max(values))


@triton.jit
def find_floor(
    sampled_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    all_reals: tl.tensor,
    all_wholes: tl.tensor,
    summaries: tl.tensor,
    all_scores: tl.tensor,
    shortlists: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The least score that top-k and top-p leave in the race. Bisection passes over a shortlist, to be quick."""
    item, slot, position = _own_row(sampled_rows, slots, positions)
    reals, wholes = all_reals + slot * _REALS, all_wholes + slot * _WHOLES
    summary = summaries + item * _FIELDS * BLOCKS
    scores, room = all_scores + item * VOCABULARY, shortlists + item * _SHORTLIST_BLOCKS * BLOCK
    top, floor = (
        tl.max(_field(summary, _TOP_SCORE, VOCABULARY, BLOCK, BLOCKS)),
        tl.full((), _LOWEST, tl.float32),
    )
    temperature, top_p = tl.load(reals + _TEMPERATURE), tl.load(reals + _TOP_P)
    top_k = tl.load(wholes + _TOP_K).to(tl.float32)
    has_top_k, is_drawn = (top_k > 0) & (top_k < VOCABULARY), position >= tl.load(wholes + _FIRST_DRAW)
    if is_drawn & (temperature >= _COLDEST) & (top > _LOWEST) & (has_top_k | (top_p < 1)):
        sharpness, total = 1.0 / temperature, tl.full((), 0, tl.float32)
        if has_top_k:
            least = _below_top_k(scores, room, top_k, VOCABULARY, BLOCK)
        else:  # all the tokens below this weigh less than half of what top-p leaves out
            total = _mass_from(scores, VOCABULARY, floor, top, sharpness, True, BLOCK)
            least = top + temperature * tl.log((1 - top_p) * total / (2 * VOCABULARY))
        listed, count = _shortlist(scores, room, least, VOCABULARY, BLOCK)
        if has_top_k:
            floor = tl.maximum(least, _highest_floor(listed, count, top_k, 0.0, 0.0, False, BLOCK))
            if (floor > _LOWEST) & (_mass_from(listed, count, floor, 0.0, 0.0, False, BLOCK) > top_k):
                _drop_surplus(listed, count, floor, top_k, BLOCK)
                _drop_surplus(scores, tl.full((), VOCABULARY, tl.int32), floor, top_k, BLOCK)
            total = _mass_from(listed, count, floor, top, sharpness, True, BLOCK)
        if top_p < 1:
            wanted = tl.maximum(top_p * total, 1.0)
            nucleus = _highest_floor(listed, count, wanted, top, sharpness, True, BLOCK)
            floor = tl.maximum(tl.maximum(floor, least), nucleus)
    tl.store(summary + _FLOOR * BLOCKS, floor)


@triton.jit
def race(
    sampled_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    all_reals: tl.tensor,
    all_wholes: tl.tensor,
    summaries: tl.tensor,
    all_scores: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    item, slot, position = _own_row(sampled_rows, slots, positions)
    reals, wholes = all_reals + slot * _REALS, all_wholes + slot * _WHOLES
    summary = summaries + item * _FIELDS * BLOCKS
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = _read(all_scores + item * VOCABULARY, token, VOCABULARY)
    top, temperature = (
        tl.max(_field(summary, _TOP_SCORE, VOCABULARY, BLOCK, BLOCKS)),
        tl.load(reals + _TEMPERATURE),
    )
    speeds = tl.where(values == top, 1.0, 0.0)
    if (temperature >= _COLDEST) & (top > _LOWEST):
        weights = tl.where(values == top, 1.0, tl.exp((values - top) * (1.0 / temperature)))
        runs = (values >= tl.load(summary + _FLOOR * BLOCKS)) & (weights >= tl.load(reals + _MIN_P))
        speeds = tl.where(runs, weights / _noise(tl.load(wholes + _SEED), position, token), 0.0)
    speed = tl.max(speeds)
    fastest = tl.min(tl.where(speeds == speed, token, VOCABULARY))
    tl.store(summary + _SPEED * BLOCKS + tl.program_id(1), speed)
    tl.store(summary + _FASTEST * BLOCKS + tl.program_id(1), fastest.to(tl.float32))


@triton.jit(
    do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["all_logits", "logits_stride"]
)
def conclude(
    sampled_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    all_wholes: tl.tensor,
    summaries: tl.tensor,
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    out_tokens: tl.tensor,
    out_logprobs: tl.tensor,
    out_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Report the winner, or the prompt's own token, and the likeliest ones."""
    item, slot, position = _own_row(sampled_rows, slots, positions)
    wholes, logits = all_wholes + slot * _WHOLES, all_logits + item * logits_stride
    summary = summaries + item * _FIELDS * BLOCKS
    drawn, logprobs = out_tokens + item * out_stride, out_logprobs + item * out_stride
    tops = _field(summary, _TOP_LOGIT, VOCABULARY, BLOCK, BLOCKS)
    top, masses = tl.max(tops), _field(summary, _MASS, VOCABULARY, BLOCK, BLOCKS)
    log_total = tl.log(tl.sum(tl.where(tops > _LOWEST, masses * tl.exp(tops - top), 0.0)))
    score, best = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for rank in range(1, tl.load(wholes + _TOP_LOGPROBS).to(tl.int32) + 1):
        score, best = _best_after(logits, score, best, VOCABULARY, BLOCK)
        tl.store(drawn + rank, best)
        tl.store(logprobs + rank, score - top - log_total)

    appended = tokens + slot * tokens_stride + position
    if position < tl.load(wholes + _FIRST_DRAW):
        winner = tl.load(appended)
    else:
        speeds = _field(summary, _SPEED, VOCABULARY, BLOCK, BLOCKS)
        fastest = _field(summary, _FASTEST, VOCABULARY, BLOCK, BLOCKS)
        winner = tl.min(tl.where(speeds == tl.max(speeds), fastest, VOCABULARY)).to(tl.int32)
        tl.store(appended, winner)
    tl.store(drawn, winner)
    tl.store(logprobs, tl.load(logits + winner) - top - log_total)
