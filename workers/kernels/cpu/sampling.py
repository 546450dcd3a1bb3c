"""Drawing a token. Nothing is sorted: each filter is a threshold on the scores, found by bisection.

The draw is an exponential race: the token with the largest weight / noise wins, where the noise is a
hash of seed, position and token. There is no generator state.
"""

import math
from typing import Any

import numpy as np

from tf_actor.protocol.messages.generation import MAX_STOP_TOKENS
from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, Longs, helper
from tf_actor.workers.kernels.cpu.simd import (
    INFINITY,
    LANES,
    exp,
    float_from_bits,
    keep_first,
    lane_max,
    lane_sum,
    larger,
    load,
    load_first,
    splat,
    store,
    where_at_least,
)
from tf_actor.workers.kernels.interface import Real, Whole

_REALS, _WHOLES = len(Real), len(Whole)
_INFINITY_BITS = 0x7F800000
_LARGEST_SCORE = 1e38
_BAND = 64 * LANES


@helper
def _copy_scores(logits: Any, vocabulary: int, scores: Any) -> None:
    """Pad to whole vectors with -inf. NaN becomes -inf too."""
    for at in range(0, vocabulary, LANES):
        values = keep_first(load_first(logits + at, vocabulary - at), vocabulary - at, -INFINITY)
        store(scores + at, larger(values, splat(-INFINITY)))


@helper
def _best(scores: Any, size: int) -> int:
    """The index of the top score. Ties go to the lowest."""
    tops = splat(-INFINITY)
    for at in range(0, size, LANES):
        tops = larger(load(scores + at), tops)
    top, at = lane_max(tops), 0
    while lane_max(load(scores + at)) != top:
        at += LANES
    while scores[at] != top:
        at += 1
    return at


@helper
def _weigh(scores: Any, size: int, top: float, temperature: float, weights: Any) -> float:
    total = splat(0.0)
    for at in range(0, size, LANES):
        values = exp((load(scores + at) - splat(top)) * splat(1.0 / temperature))
        store(weights + at, values)
        total = total + values
    return float(lane_sum(total))


@helper
def _mass_from(scores: Any, size: int, floor: float, weights: Any, weighted: bool) -> float:
    """The weight, or the number, of the tokens that score at least `floor`."""
    total, zero, floors = splat(0.0), splat(0.0), splat(floor)
    for at in range(0, size, LANES):
        amounts = load(weights + at) if weighted else splat(1.0)
        total = total + where_at_least(load(scores + at), floors, amounts, zero)
    return float(lane_sum(total))


@helper
def _nth_float(order: int) -> Any:
    """The floats in rising order, with zero at 0."""
    return float_from_bits(order if order >= 0 else (1 << 31) - order)


@helper
def _highest_floor(scores: Any, size: int, weights: Any, weighted: bool, wanted: float) -> Any:
    """The highest score from which on the tokens' mass is at least `wanted`."""
    low, high = -_INFINITY_BITS, _INFINITY_BITS
    while high - low > 1:
        middle = (low + high) // 2
        if _mass_from(scores, size, _nth_float(middle), weights, weighted) >= wanted:
            low = middle
        else:
            high = middle
    return _nth_float(low)


@helper
def _drop_below(scores: Any, size: int, floor: float, weights: Any) -> None:
    for at in range(0, size, LANES):
        store(weights + at, where_at_least(load(scores + at), splat(floor), load(weights + at), splat(0.0)))


@helper
def _keep_top_k(scores: Any, size: int, count: int, weights: Any) -> None:
    floor = _highest_floor(scores, size, weights, False, float(count))
    _drop_below(scores, size, floor, weights)
    surplus = int(_mass_from(scores, size, floor, weights, False)) - count
    token = size - 1
    while surplus > 0:  # ties go to the lowest index
        if scores[token] == floor:
            weights[token] = 0.0
            surplus -= 1
        token -= 1


@helper
def _keep_contenders(scores: Any, size: int, top_k: int, room: Any, starts: Any) -> int:
    """Close up the vectors that may hold one of the top k, and note each one's first token. Returns the new size.

    The others would weigh nothing, and a token keeps its lane, so no later sum changes by a bit.
    """
    floor, bands = -INFINITY, size // _BAND
    if 0 < top_k <= bands * LANES:  # the k-th best of some tokens is at most the k-th best of all
        for band in range(bands):
            tops = splat(-INFINITY)
            for at in range(band * _BAND, (band + 1) * _BAND, LANES):
                tops = larger(load(scores + at), tops)
            store(room + band * LANES, tops)
        floor = _highest_floor(room, bands * LANES, room, False, float(top_k))
    kept = 0
    for at in range(0, size, LANES):
        if lane_max(load(scores + at)) >= floor:
            store(scores + kept, load(scores + at))
            starts[kept // LANES] = at
            kept += LANES
    return kept


@helper
def _mix(value: Any) -> Any:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@helper
def _race(weights: Any, size: int, starts: Any, least: float, seed: int, position: int, fallback: int) -> int:
    step = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(_mix(np.uint64(seed) + step) + np.uint64(position) * step)
    winner, best = fallback, 0.0
    for at in range(size):
        weight = weights[at]
        if weight >= least:
            token = int(starts[at // LANES]) + at % LANES
            uniform = (float(np.int64(_mix(key + np.uint64(token) * step) >> np.uint64(12))) + 0.5) * 2.0**-52
            # The noise is at least `uniform`, which spares nearly every token its logarithm.
            if weight > best * uniform:
                speed = weight / -math.log1p(-uniform)
                if speed > best:
                    winner, best = token, speed
    return winner


@helper
def _draw(
    scores: Any, vocabulary: int, size: int, reals: Any, wholes: Any, position: int, weights: Any
) -> int:
    best, temperature = _best(scores, size), reals[Real.TEMPERATURE.value]
    if temperature == 0:
        return best
    top, top_k, top_p = scores[best], wholes[Whole.TOP_K.value], reals[Real.TOP_P.value]
    starts = weights + size
    size = _keep_contenders(scores, size, top_k if top_k < vocabulary else 0, weights, starts)
    _weigh(scores, size, top, temperature, weights)
    if 0 < top_k < vocabulary:
        _keep_top_k(scores, size, top_k, weights)
    if top_p < 1:
        wanted = max(top_p * _mass_from(scores, size, -INFINITY, weights, True), 1.0)
        _drop_below(scores, size, _highest_floor(scores, size, weights, True, wanted), weights)
    least = max(reals[Real.MIN_P.value], 1e-38)
    return _race(weights, size, starts, least, wholes[Whole.SEED.value], position, best)


@helper
def _count_up(counts: Any, vocabulary: int, latest: Any, length: int, totals: Any) -> None:
    """Add the latest tokens, which `counts` lacks. Only a draw after a wrong guess can meet one that is changing."""
    for token in range(vocabulary):
        totals[token] = counts[token]
    for at in range(length):
        totals[latest[at]] += 2


@helper
def _adjust(scores: Any, vocabulary: int, bias: Any, counts: Any, reals: Any) -> None:
    repetition = reals[Real.REPETITION_PENALTY.value]
    presence, frequency = reals[Real.PRESENCE_PENALTY.value], reals[Real.FREQUENCY_PENALTY.value]
    for token in range(vocabulary):
        score = float(scores[token] + bias[token])
        if counts[token]:
            score = score / repetition if score > 0 else score * repetition
            generated = int(counts[token]) // 2
            if generated > 0:
                score -= presence + frequency * generated
            score = score if abs(score) < _LARGEST_SCORE else math.copysign(_LARGEST_SCORE, score)
        scores[token] = score


@helper
def _mask(scores: Any, vocabulary: int, allowed: Any) -> None:
    for token in range(vocabulary):
        scores[token] = scores[token] if (allowed[token >> 5] >> (token & 31)) & 1 else -INFINITY


@Kernel
def sample(
    item: int,
    scratch: Floats,
    all_logits: Floats,
    logits_stride: int,
    vocabulary: int,
    sampled_rows: Ints,
    slots: Ints,
    positions: Ints,
    tokens: Ints,
    context: int,
    all_reals: Floats,
    all_wholes: Longs,
    bias: Floats,
    counts: Ints,
    stop_tokens: Ints,
    allowed: Ints,
    out_tokens: Ints,
    out_logprobs: Floats,
    out_stride: int,
) -> None:
    """An item is one sampled row."""
    slot, position = slots[sampled_rows[item]], positions[sampled_rows[item]] + 1
    logits = all_logits + item * logits_stride
    reals = all_reals + slot * _REALS
    wholes = all_wholes + slot * _WHOLES
    drawn, logprobs = out_tokens + item * out_stride, out_logprobs + item * out_stride
    size = -(-vocabulary // LANES) * LANES
    scores, weights = scratch, scratch + size

    _copy_scores(logits, vocabulary, scores)
    top = scores[_best(scores, size)]
    log_total = math.log(_weigh(scores, size, top, 1.0, weights))
    reported = 1 + min(wholes[Whole.TOP_LOGPROBS.value], vocabulary)
    for rank in range(1, reported):
        drawn[rank] = _best(scores, size)
        scores[drawn[rank]] = -INFINITY
    if reported > 1:
        _copy_scores(logits, vocabulary, scores)

    if position >= wholes[Whole.FIRST_DRAW.value]:
        if wholes[Whole.ADJUSTED.value]:
            counted = wholes[Whole.COUNTED.value]
            latest = tokens + slot * context + counted
            _count_up(counts + slot * vocabulary, vocabulary, latest, position - counted, weights)
            _adjust(scores, vocabulary, bias + slot * vocabulary, weights, reals)
        if wholes[Whole.MASKED.value]:
            _mask(scores, vocabulary, allowed + item * ((vocabulary + 31) // 32))
        for index in range(wholes[Whole.STOP_TOKENS.value] * (position < wholes[Whole.FIRST_STOP.value])):
            scores[stop_tokens[slot * MAX_STOP_TOKENS + index]] = -INFINITY
        tokens[slot * context + position] = _draw(scores, vocabulary, size, reals, wholes, position, weights)

    drawn[0] = tokens[slot * context + position]
    for rank in range(reported):
        logprobs[rank] = logits[drawn[rank]] - top - log_total
