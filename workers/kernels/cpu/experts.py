"""Taking rows to their experts and back. A row's choice and its sum depend on that row alone."""

import math
from typing import Any

from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.simd import (
    INFINITY,
    LANES,
    float_from_bits,
    fma,
    load_first,
    splat,
    store_first,
)

_LOWEST, _HIGHEST = -1e38, 1e38


@helper
def _finite(score: float) -> float:
    return min(score, _HIGHEST) if score > _LOWEST else _LOWEST


@helper
def _best(scores: Any, experts: int) -> int:
    best = 0
    for expert in range(1, experts):
        if scores[expert] > scores[best]:
            best = expert
    return best


@Kernel
def choose(
    row: int,
    scratch: Floats,
    scores: Floats,
    scores_stride: int,
    experts: int,
    chosen: int,
    among_all: int,
    choices: Ints,
    weights: Floats,
) -> None:
    """Even a row of NaN gets experts that exist, each once."""
    for expert in range(experts):
        scratch[expert] = _finite(scores[row * scores_stride + expert])
    top, total = 0.0, 0.0
    for rank in range(chosen):
        best = _best(scratch, experts)
        if rank == 0:
            top = scratch[best]
        choices[row * chosen + rank], weights[row * chosen + rank] = best, math.exp(scratch[best] - top)
        total += weights[row * chosen + rank]
        scratch[best] = -INFINITY
    for expert in range(experts if among_all else 0):
        total += math.exp(scratch[expert] - top)
    for rank in range(chosen):
        weights[row * chosen + rank] /= total


@Kernel
def steer(
    row: int,
    merits: Floats,
    scores: Floats,
    scores_stride: int,
    experts: int,
    chosen: int,
    scale_bits: int,
    bias: Floats,
    by_token: Ints,
    is_by_token: int,
    tokens: Ints,
    tokens_stride: int,
    slots: Ints,
    positions: Ints,
    choices: Ints,
    weights: Floats,
) -> None:
    """DeepSeek's `choose`."""
    shares, total = merits + experts, 1e-20
    for expert in range(experts):
        score = scores[row * scores_stride + expert]
        shares[expert] = math.sqrt(max(score, 0) + math.log1p(math.exp(-abs(score))))
        merits[expert] = 0.0 if is_by_token else _finite(shares[expert] + bias[expert])
    token = tokens[slots[row] * tokens_stride + positions[row]]
    for rank in range(chosen):
        best = by_token[token * chosen + rank] if is_by_token else _best(merits, experts)
        choices[row * chosen + rank], merits[best] = best, -INFINITY
        total += shares[best]
    for pair in range(row * chosen, (row + 1) * chosen):
        weights[pair] = shares[choices[pair]] / total * float_from_bits(scale_bits)


@Kernel
def arrange(
    item: int,
    next_place: Ints,
    places: Ints,
    pairs: int,
    experts: int,
    blocks: Ints,
    block_count: int,
    block_rows: int,
) -> None:
    """A counting sort, as one item. It replaces each pair's expert by its place."""
    for expert in range(experts):
        next_place[expert] = 0
    for pair in range(pairs):
        next_place[places[pair]] += 1
    for at in range(3 * block_count):
        blocks[at] = 0
    start, block = 0, 0
    for expert in range(experts):
        end = start + next_place[expert]
        for first in range(start, end, block_rows):
            blocks[3 * block], blocks[3 * block + 1], blocks[3 * block + 2] = (
                first,
                min(block_rows, end - first),
                expert,
            )
            block += 1
        next_place[expert], start = start, end
    for pair in range(pairs):
        expert = places[pair]
        places[pair] = next_place[expert]
        next_place[expert] += 1


@Kernel
def spread(
    pair: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    width: int,
    places: Ints,
    chosen: int,
    out: Floats,
    out_stride: int,
) -> None:
    source, target = x + pair // chosen * x_stride, out + places[pair] * out_stride
    for at in range(0, width, LANES):
        store_first(target + at, load_first(source + at, width - at), width - at)


@Kernel
def combine(
    row: int,
    scratch: Floats,
    pairs: Floats,
    pairs_stride: int,
    width: int,
    places: Ints,
    weights: Floats,
    chosen: int,
    out: Floats,
    out_stride: int,
) -> None:
    for at in range(0, width, LANES):
        total, target = splat(0.0), out + (row * out_stride + at)
        for pair in range(row * chosen, (row + 1) * chosen):
            total = fma(
                splat(weights[pair]),
                load_first(pairs + (places[pair] * pairs_stride + at), width - at),
                total,
            )
        store_first(target, load_first(target, width - at) + total, width - at)
