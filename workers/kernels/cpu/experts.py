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
    factors: Floats,
    factored: int,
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
        if factored:
            weights[row * chosen + rank] *= factors[choices[row * chosen + rank]]


@Kernel
def steer(
    row: int,
    merits: Floats,
    scores: Floats,
    scores_stride: int,
    experts: int,
    chosen: int,
    shared: int,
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
    """DeepSeek's `choose`. With `shared`, the last of the `chosen` is the shared expert."""
    shares, total, scored = merits + experts, 1e-20, chosen - shared
    for expert in range(experts):
        score = scores[row * scores_stride + expert]
        shares[expert] = math.sqrt(max(score, 0) + math.log1p(math.exp(-abs(score))))
        merits[expert] = 0.0 if is_by_token else _finite(shares[expert] + bias[expert])
    token = tokens[slots[row] * tokens_stride + positions[row]]
    for rank in range(scored):
        best = by_token[token * scored + rank] if is_by_token else _best(merits, experts)
        choices[row * chosen + rank], merits[best] = best, -INFINITY
        total += shares[best]
    for pair in range(row * chosen, row * chosen + scored):
        weights[pair] = shares[choices[pair]] / total * float_from_bits(scale_bits)
    if shared:
        choices[row * chosen + scored], weights[row * chosen + scored] = experts, 1.0


@Kernel
def arrange(
    item: int,
    next_place: Ints,
    places: Ints,
    sources: Ints,
    pairs: int,
    chosen: int,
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
            blocks[3 * block] = first
            blocks[3 * block + 1] = min(block_rows, end - first)
            blocks[3 * block + 2] = expert
            block += 1
        next_place[expert], start = start, end
    for pair in range(pairs):
        expert = places[pair]
        places[pair], sources[next_place[expert]] = next_place[expert], pair // chosen
        next_place[expert] += 1


@helper
def block_of(block: int, rows: int, block_rows: int, blocks: Any, routed: int) -> tuple[int, int, int]:
    """Return a block's first row, its end and its expert."""
    first, end, expert = block * block_rows, min(rows, (block + 1) * block_rows), 0
    if routed:
        first = blocks[3 * block]
        end = blocks[3 * block] + blocks[3 * block + 1]
        expert = blocks[3 * block + 2]
    return first, end, expert


@Kernel
def reorder(
    item: int,
    scratch: Floats,
    block_count: int,
    rows: int,
    block_rows: int,
    blocks: Ints,
    routed: int,
    sources: Ints,
    gathering: int,
    x: Floats,
    x_part_stride: int,
    x_stride: int,
    orders: Ints,
    experts: int,
    width: int,
    out: Floats,
) -> None:
    """Copy each row's inputs in the order that its matrix wants. An item is a part of a block."""
    part = item // block_count
    first, end, expert = block_of(item % block_count, rows, block_rows, blocks, routed)
    order = orders + (part * experts + expert) * width
    for row in range(first, end):
        source = x + (part * x_part_stride + (sources[row] if gathering else row) * x_stride)
        target = out + (part * rows + row) * width
        for at in range(width):
            target[at] = source[order[at]]


@Kernel
def spread(
    pair: int, scratch: Floats, x: Floats, x_stride: int, width: int, sources: Ints, out: Floats
) -> None:
    source, target = x + sources[pair] * x_stride, out + pair * width
    for at in range(0, width, LANES):
        store_first(target + at, load_first(source + at, width - at), width - at)


@Kernel
def combine(
    item: int,
    scratch: Floats,
    parts: int,
    pairs: Floats,
    pairs_part_stride: int,
    pairs_stride: int,
    width: int,
    places: Ints,
    weights: Floats,
    chosen: int,
    adding: int,
    out: Floats,
    out_part_stride: int,
    out_stride: int,
) -> None:
    """An item is a part of a row."""
    row, part = item // parts, item % parts
    for at in range(0, width, LANES):
        total, target = splat(0.0), out + (part * out_part_stride + row * out_stride + at)
        for pair in range(row * chosen, (row + 1) * chosen):
            source = pairs + (part * pairs_part_stride + places[pair] * pairs_stride + at)
            total = fma(splat(weights[pair]), load_first(source, width - at), total)
        if adding:
            total = load_first(target, width - at) + total
        store_first(target, total, width - at)
