"""Drawing a token on the device: one program for each row, which passes over the vocabulary a few times.

The method and the noise are the CPU kernel's: thresholds by bisection, then an exponential race.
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

_LOWEST = tl.constexpr(float("-inf"))
_LARGEST_SCORE = tl.constexpr(1e38)
_COLDEST = tl.constexpr(1e-30)  # below this a GPU's division would meet a denormal
_INFINITY_BITS = tl.constexpr(0x7F800000)
_STEP = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _read(scores: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """NaN and what lies past the vocabulary read as -inf, and +inf as a large number."""
    values = tl.load(scores + token, mask=token < VOCABULARY, other=_LOWEST)
    return tl.where(values == values, tl.minimum(values, _LARGEST_SCORE), _LOWEST)


@triton.jit
def _best_after(
    scores: tl.tensor, last: tl.tensor, last_token: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next in order of falling score, with ties by rising token. Token 0 if there is none."""
    tops, tokens = tl.full((BLOCK,), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = _read(scores, token, VOCABULARY)
        better = ((values < last) | ((values == last) & (token > last_token))) & (values > tops)
        tops, tokens = tl.where(better, values, tops), tl.where(better, token, tokens)
    top = tl.max(tops)
    return top, tl.min(tl.where(tops == top, tokens, VOCABULARY))


@triton.jit
def _best(scores: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    top, token = _best_after(scores, float("inf"), -1, VOCABULARY, BLOCK)
    return top, token


@triton.jit
def _mass_from(
    scores: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight, or the number, of the tokens that score at least `floor`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        values = _read(scores, first + tl.arange(0, BLOCK), VOCABULARY)
        if WEIGHTED:
            sums += tl.where(values >= floor, tl.exp((values - top) * sharpness), 0.0)
        else:
            sums += tl.where(values >= floor, 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _nth_float(order: tl.tensor) -> tl.tensor:
    """The floats in rising order, with zero at 0."""
    size = tl.abs(order).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def _highest_floor(
    scores: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A score from which on the tokens' mass is at least `wanted`, and which keeps no more than it must."""
    low, high = tl.full((), -_INFINITY_BITS, tl.int64), tl.full((), _INFINITY_BITS, tl.int64)
    while high - low > 1:
        middle = low + (high - low) // 2
        mass = _mass_from(scores, _nth_float(middle), top, sharpness, WEIGHTED, VOCABULARY, BLOCK)
        low, high = tl.where(mass >= wanted, middle, low), tl.where(mass > wanted, high, middle)
    return _nth_float(low)


@triton.jit
def _keep_top_k(scores: tl.tensor, count: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    floor = _highest_floor(scores, count, 0.0, 0.0, False, VOCABULARY, BLOCK)
    surplus = _mass_from(scores, floor, 0.0, 0.0, False, VOCABULARY, BLOCK) - count
    tl.debug_barrier()
    for block in range(0, (VOCABULARY + BLOCK - 1) // BLOCK):  # from the end, as ties go to the lowest token
        token = ((VOCABULARY - 1) // BLOCK - block) * BLOCK + tl.arange(0, BLOCK)
        values = _read(scores, token, VOCABULARY)
        tied = tl.where(values == floor, 1.0, 0.0)
        surplus -= tl.sum(tied)
        dropped = (values < floor) | ((values == floor) & (tied - tl.cumsum(tied) <= surplus))
        tl.debug_barrier()
        tl.store(scores + token, _LOWEST, mask=dropped & (token < VOCABULARY))
    tl.debug_barrier()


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
def _draw(
    scores: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    top, winner = _best(scores, VOCABULARY, BLOCK)
    temperature = tl.load(reals + _TEMPERATURE)
    if (temperature >= _COLDEST) & (top > _LOWEST):
        sharpness, top_k, top_p = 1.0 / temperature, tl.load(wholes + _TOP_K), tl.load(reals + _TOP_P)
        if (top_k > 0) & (top_k < VOCABULARY):
            _keep_top_k(scores, top_k.to(tl.float32), VOCABULARY, BLOCK)
        floor = tl.full((), _LOWEST, tl.float32)
        if top_p < 1:
            wanted = top_p * _mass_from(scores, floor, top, sharpness, True, VOCABULARY, BLOCK)
            floor = _highest_floor(scores, tl.maximum(wanted, 1.0), top, sharpness, True, VOCABULARY, BLOCK)
        seed, least = tl.load(wholes + _SEED), tl.load(reals + _MIN_P)
        speeds, tokens = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32) + winner
        for first in range(0, VOCABULARY, BLOCK):
            token = first + tl.arange(0, BLOCK)
            values = _read(scores, token, VOCABULARY)
            weights = tl.where(values == top, 1.0, tl.exp((values - top) * sharpness))
            speed = weights / _noise(seed, position, token)
            better = (values >= floor) & (weights >= least) & (speed > speeds)
            speeds, tokens = tl.where(better, speed, speeds), tl.where(better, token, tokens)
        winner = tl.min(tl.where(speeds == tl.max(speeds), tokens, VOCABULARY))
    return winner


@triton.jit
def _adjusted(values: tl.tensor, bias: tl.tensor, counts: tl.tensor, reals: tl.tensor) -> tl.tensor:
    repetition, generated = tl.load(reals + _REPETITION), counts // 2
    values += bias
    seen = tl.where(values > 0, values / repetition, values * repetition)
    seen -= tl.where(generated > 0, tl.load(reals + _PRESENCE) + tl.load(reals + _FREQUENCY) * generated, 0.0)
    return tl.where(counts > 0, tl.minimum(tl.maximum(seen, -_LARGEST_SCORE), _LARGEST_SCORE), values)


# Alignment decides how a row is spread over threads, and so the order of its sums. Hence one variant for all.
@triton.jit(
    do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["all_logits", "logits_stride"]
)
def sample(
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    all_scores: tl.tensor,
    sampled_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    all_reals: tl.tensor,
    all_wholes: tl.tensor,
    all_bias: tl.tensor,
    all_counts: tl.tensor,
    stop_tokens: tl.tensor,
    all_allowed: tl.tensor,
    out_tokens: tl.tensor,
    out_logprobs: tl.tensor,
    out_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`all_scores` is room for each row's adjusted logits."""
    item = tl.program_id(0).to(tl.int64)
    row = tl.load(sampled_rows + item)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    logits, scores = all_logits + item * logits_stride, all_scores + item * VOCABULARY
    reals = all_reals + slot * _REALS
    wholes = all_wholes + slot * _WHOLES
    counts = all_counts + slot * VOCABULARY
    drawn, logprobs = out_tokens + item * out_stride, out_logprobs + item * out_stride

    top, best = _best(logits, VOCABULARY, BLOCK)
    log_total = tl.log(_mass_from(logits, _LOWEST, top, 1.0, True, VOCABULARY, BLOCK))
    alternatives, score = tl.load(wholes + _TOP_LOGPROBS).to(tl.int32), top
    for rank in range(1, alternatives + 1):
        if rank > 1:
            score, best = _best_after(logits, score, best, VOCABULARY, BLOCK)
        tl.store(drawn + rank, best)
        tl.store(logprobs + rank, score - top - log_total)

    if position < tl.load(wholes + _FIRST_DRAW):
        given = tl.load(tokens + slot * tokens_stride + position)
        tl.store(drawn, given)
        tl.store(logprobs, tl.load(logits + given) - top - log_total)
        return

    is_adjusted, is_masked = tl.load(wholes + _ADJUSTED) != 0, tl.load(wholes + _MASKED) != 0
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values, inside = _read(logits, token, VOCABULARY), token < VOCABULARY
        if is_adjusted:
            bias = tl.load(all_bias + slot * VOCABULARY + token, mask=inside, other=0.0)
            values = _adjusted(values, bias, tl.load(counts + token, mask=inside, other=0), reals)
        if is_masked:
            words = tl.load(
                all_allowed + slot * ((VOCABULARY + 31) // 32) + token // 32, mask=inside, other=0
            )
            values = tl.where((words >> (token % 32)) & 1 != 0, values, _LOWEST)
        tl.store(scores + token, values, mask=inside)
    tl.debug_barrier()
    stop = tl.arange(0, _STOP_ROOM)
    barred = (stop < tl.load(wholes + _STOP_TOKENS)) & (position < tl.load(wholes + _FIRST_STOP))
    tl.store(
        scores + tl.load(stop_tokens + slot * _STOP_ROOM + stop, mask=barred, other=0), _LOWEST, mask=barred
    )
    tl.debug_barrier()

    winner = _draw(scores, reals, wholes, position, VOCABULARY, BLOCK)
    tl.store(drawn, winner)
    tl.store(logprobs, tl.load(logits + winner) - top - log_total)
    tl.store(tokens + slot * tokens_stride + position, winner)
    if is_adjusted:
        seen = tl.load(counts + winner)
        tl.debug_barrier()
        tl.store(counts + winner, seen + 2)
