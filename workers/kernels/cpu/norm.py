"""Normalising and scaling rows and heads."""

import math
from typing import Any

from tf_actor.workers.kernels.cpu.compiler import Floats, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.matmul import sum_of_parts
from tf_actor.workers.kernels.cpu.simd import (
    LANES,
    exp,
    float_from_bits,
    fma,
    lane_sum,
    larger,
    load_first,
    splat,
    store_first,
)

RESCALED_COLUMNS = 8192
"""An item takes so many, so that threads can share a single row of logits."""


@helper
def dot(a: Any, b: Any, width: int) -> float:
    sums = splat(0.0)
    for at in range(0, width, LANES):
        sums = fma(load_first(a + at, width - at), load_first(b + at, width - at), sums)
    total: float = lane_sum(sums)
    return total


@helper
def rms_norm(source: Any, width: int, gain: Any, eps_bits: int, out: Any) -> None:
    scale = splat(1.0 / math.sqrt(dot(source, source, width) / width + float_from_bits(eps_bits)))
    for at in range(0, width, LANES):
        scaled = load_first(source + at, width - at) * scale * load_first(gain + at, width - at)
        store_first(out + at, scaled, width - at)


@Kernel
def normalise(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    picks: Ints,
    picked: int,
    width: int,
    gain: Floats,
    eps_bits: int,
    out: Floats,
    out_stride: int,
) -> None:
    rms_norm(x + (picks[row] if picked else row) * x_stride, width, gain, eps_bits, out + row * out_stride)


@Kernel
def normalise_heads(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    heads: int,
    width: int,
    gains: Floats,
    eps_bits: int,
    out: Floats,
    out_stride: int,
) -> None:
    for at in range(0, heads * width, width):
        rms_norm(x + (row * x_stride + at), width, gains + at, eps_bits, out + (row * out_stride + at))


@Kernel
def normalise_parts(
    row: int,
    scratch: Floats,
    parts: Floats,
    part_stride: int,
    stride: int,
    count: int,
    width: int,
    gain: Floats,
    eps_bits: int,
    add: int,
    scale_bits: int,
    out: Floats,
    out_stride: int,
) -> None:
    for at in range(0, width, LANES):
        total = sum_of_parts(parts + (row * stride + at), part_stride, count, width - at)
        store_first(scratch + at, total, width - at)
    rms_norm(scratch, width, gain, eps_bits, scratch)
    for at in range(0, width, LANES):
        target, result = out + (row * out_stride + at), load_first(scratch + at, width - at)
        if add:
            result = load_first(target, width - at) + result
        store_first(target, result * splat(float_from_bits(scale_bits)), width - at)


@Kernel
def rescale(
    item: int,
    scratch: Floats,
    steps: int,
    x: Floats,
    x_stride: int,
    width: int,
    factor_bits: int,
    capped: int,
) -> None:
    row, first = x + item // steps * x_stride, item % steps * RESCALED_COLUMNS
    factor, one = splat(float_from_bits(factor_bits)), splat(1.0)
    for at in range(first, min(width, first + RESCALED_COLUMNS), LANES):
        values = load_first(row + at, width - at)
        if capped:
            falling = exp(splat(-2.0) * larger(splat(-20.0), values / factor))
            values = (one - falling) / (one + falling)
        store_first(row + at, values * factor, width - at)


@Kernel
def standardise(
    row: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    width: int,
    gain: Floats,
    bias: Floats,
    eps_bits: int,
    out: Floats,
    out_stride: int,
) -> None:
    source, target, sums = x + row * x_stride, out + row * out_stride, splat(0.0)
    for at in range(0, width, LANES):
        sums = sums + load_first(source + at, width - at)
    mean = splat(lane_sum(sums) / width)
    for at in range(0, width, LANES):
        store_first(scratch + at, load_first(source + at, width - at) - mean, width - at)
    rms_norm(scratch, width, gain, eps_bits, scratch)
    for at in range(0, width, LANES):
        store_first(
            target + at, load_first(scratch + at, width - at) + load_first(bias + at, width - at), width - at
        )
