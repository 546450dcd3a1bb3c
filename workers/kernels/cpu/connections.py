"""Hyper-connections, and Engram's gate. An item is a row."""

import math
from typing import Any

from tf_actor.protocol.families.deepseek.shape import MIX_COLUMNS, RESIDUALS
from tf_actor.workers.kernels.cpu.compiler import Floats, Kernel, helper
from tf_actor.workers.kernels.cpu.matmul import sum_of_parts
from tf_actor.workers.kernels.cpu.norm import dot
from tf_actor.workers.kernels.cpu.simd import LANES, float_from_bits, fma, load_first, splat, store_first
from tf_actor.workers.kernels.deepseek import MIX_TERMS

_MATRIX = 2 * RESIDUALS  # where a mix's matrix starts


@helper
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@helper
def _balance(matrix: Any, line_step: int, step: int, eps: float) -> None:
    """Bring the sum of each row, or of each column, to one."""
    for line in range(RESIDUALS):
        total = eps
        for at in range(RESIDUALS):
            total += matrix[line * line_step + at * step]
        for at in range(RESIDUALS):
            matrix[line * line_step + at * step] /= total


@helper
def _sinkhorn(matrix: Any, rounds: int, eps: float) -> None:
    for first in range(0, RESIDUALS * RESIDUALS, RESIDUALS):
        top = matrix[first]
        for at in range(first, first + RESIDUALS):
            top = max(top, matrix[at])
        for at in range(first, first + RESIDUALS):
            matrix[at] = math.exp(matrix[at] - top)
    _balance(matrix, RESIDUALS, 1, 0.0)
    for at in range(RESIDUALS * RESIDUALS):
        matrix[at] += eps
    for turn in range(rounds):
        if turn:
            _balance(matrix, RESIDUALS, 1, eps)
        _balance(matrix, 1, RESIDUALS, eps)


@Kernel
def weigh(
    row: int,
    scratch: Floats,
    residuals: Floats,
    residuals_stride: int,
    width: int,
    products: Floats,
    products_stride: int,
    scales: Floats,
    biases: Floats,
    rounds: int,
    eps_bits: int,
    norm_eps_bits: int,
    mixes: Floats,
    mixes_stride: int,
) -> None:
    own = residuals + row * residuals_stride
    terms = products + row * products_stride
    mix = mixes + row * mixes_stride
    size = math.sqrt(dot(own, own, width) / width + float_from_bits(norm_eps_bits))
    eps = float(float_from_bits(eps_bits))
    for at in range(MIX_COLUMNS):
        total = 0.0
        for term in range(MIX_TERMS):
            total += terms[term * MIX_COLUMNS + at]
        mix[at] = total / size * scales[at] + biases[at]
    for at in range(RESIDUALS):
        mix[at], mix[RESIDUALS + at] = _sigmoid(mix[at]) + eps, 2 * _sigmoid(mix[RESIDUALS + at])
    _sinkhorn(mix + _MATRIX, rounds, eps)


@Kernel
def collapse(
    row: int,
    scratch: Floats,
    residuals: Floats,
    residuals_stride: int,
    mixes: Floats,
    mixes_stride: int,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    own, mix = residuals + row * residuals_stride, mixes + row * mixes_stride
    for at in range(0, width, LANES):
        total = splat(0.0)
        for residual in range(RESIDUALS):
            total = fma(splat(mix[residual]), load_first(own + (residual * width + at), width - at), total)
        store_first(out + (row * out_stride + at), total, width - at)


@Kernel
def expand(
    row: int,
    scratch: Floats,
    residuals: Floats,
    residuals_stride: int,
    mixes: Floats,
    mixes_stride: int,
    update: Floats,
    part_stride: int,
    update_stride: int,
    parts: int,
    width: int,
) -> None:
    own, mix = residuals + row * residuals_stride, mixes + row * mixes_stride
    for at in range(0, width, LANES):
        added = sum_of_parts(update + (row * update_stride + at), part_stride, parts, width - at)
        for target in range(RESIDUALS):
            total = splat(mix[RESIDUALS + target]) * added
            for source in range(RESIDUALS):
                share = splat(mix[_MATRIX + source * RESIDUALS + target])
                total = fma(share, load_first(own + (source * width + at), width - at), total)
            store_first(scratch + target * LANES, total, LANES)
        for target in range(RESIDUALS):
            store_first(own + (target * width + at), load_first(scratch + target * LANES, LANES), width - at)


@Kernel
def recall(
    row: int,
    scratch: Floats,
    residuals: Floats,
    residuals_stride: int,
    recalled: Floats,
    recalled_stride: int,
    weights: Floats,
    width: int,
    eps_bits: int,
) -> None:
    eps, value = float_from_bits(eps_bits), recalled + (row * recalled_stride + RESIDUALS * width)
    for first in range(0, RESIDUALS * width, width):
        own, key = residuals + (row * residuals_stride + first), recalled + (row * recalled_stride + first)
        for at in range(width):
            scratch[at] = own[at] * weights[first + at]
        sizes = (dot(own, own, width) / width + eps) * (dot(key, key, width) / width + eps)
        match = dot(scratch, key, width) / math.sqrt(sizes * width)
        share = _sigmoid(math.copysign(math.sqrt(max(abs(match), 1e-6)), match))
        for at in range(width):
            own[at] += share * value[at]
