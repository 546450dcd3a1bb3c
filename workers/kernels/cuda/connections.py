"""Hyper-connections, and Engram's gate. The grid's first axis is the row."""

import triton
import triton.language as tl

from tf_actor.protocol.families.deepseek.shape import MIX_COLUMNS, RESIDUALS
from tf_actor.workers.kernels.cuda.matmul import sum_of_parts
from tf_actor.workers.kernels.deepseek import MIX_TERMS

_RESIDUALS, _COLUMNS, _TERMS = map(tl.constexpr, (RESIDUALS, MIX_COLUMNS, MIX_TERMS))


@triton.jit
def _logits(
    terms: tl.tensor, size: tl.tensor, scales: tl.tensor, biases: tl.tensor, at: tl.tensor
) -> tl.tensor:
    total = tl.load(terms + at)
    for term in tl.static_range(1, _TERMS):
        total += tl.load(terms + term * _COLUMNS + at)
    return total / size * tl.load(scales + at) + tl.load(biases + at)


@triton.jit
def _weigh(
    terms: tl.tensor,
    size: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    mix: tl.tensor,
    ROUNDS: tl.constexpr,
) -> None:
    residual = tl.arange(0, _RESIDUALS)
    tl.store(mix + residual, tl.sigmoid(_logits(terms, size, scales, biases, residual)) + eps)
    tl.store(
        mix + _RESIDUALS + residual,
        2 * tl.sigmoid(_logits(terms, size, scales, biases, _RESIDUALS + residual)),
    )

    cell = (2 + residual[:, None]) * _RESIDUALS + residual[None, :]
    matrix = _logits(terms, size, scales, biases, cell)
    matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None])
    matrix = matrix / tl.sum(matrix, axis=1)[:, None] + eps
    matrix /= tl.sum(matrix, axis=0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, axis=1)[:, None] + eps
        matrix /= tl.sum(matrix, axis=0)[None, :] + eps
    tl.store(mix + cell, matrix)


@triton.jit
def enter(
    residuals: tl.tensor,
    residuals_stride: tl.tensor,
    picks: tl.tensor,
    products: tl.tensor,
    products_stride: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    mix_eps: tl.tensor,
    new_mixes: tl.tensor,
    new_mixes_stride: tl.tensor,
    ROUNDS: tl.constexpr,
    mixes: tl.tensor,
    mixes_stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source = row if picks is None else tl.load(picks + row).to(tl.int64)
    own, inside = residuals + source * residuals_stride + column, column < WIDTH
    if products is not None:
        squares = tl.zeros((PADDED,), tl.float32)
        for residual in tl.static_range(_RESIDUALS):
            values = tl.load(own + residual * WIDTH, mask=inside, other=0.0).to(tl.float32)
            squares += values * values
        size = tl.sqrt(tl.sum(squares) / (_RESIDUALS * WIDTH) + eps)
        new_mix = new_mixes + source * new_mixes_stride
        _weigh(products + source * products_stride, size, scales, biases, mix_eps, new_mix, ROUNDS)
        tl.debug_barrier()  # the mix that is read next may be the one that another thread has just written
    total = tl.zeros((PADDED,), tl.float32)
    for residual in tl.static_range(_RESIDUALS):
        values = tl.load(own + residual * WIDTH, mask=inside, other=0.0).to(tl.float32)
        total += tl.load(mixes + source * mixes_stride + residual) * values
    result = (
        total / tl.sqrt(tl.sum(total * total) / WIDTH + eps) * tl.load(gain + column, mask=inside, other=0.0)
    )
    tl.store(out + row * out_stride + column, result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def expand(
    residuals: tl.tensor,
    residuals_stride: tl.tensor,
    mixes: tl.tensor,
    mixes_stride: tl.tensor,
    update: tl.tensor,
    part_stride: tl.tensor,
    update_stride: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    own, target = residuals + row * residuals_stride + column, tl.arange(0, _RESIDUALS)[:, None]
    shares = mixes + row * mixes_stride + _RESIDUALS + target
    total = tl.load(shares) * sum_of_parts(
        update + row * update_stride + column, part_stride, column < WIDTH, PARTS
    )
    for source in tl.static_range(_RESIDUALS):
        values = tl.load(own + source * WIDTH, mask=column < WIDTH).to(tl.float32)
        total += tl.load(shares + (1 + source) * _RESIDUALS) * values
    tl.debug_barrier()  # another thread may yet read what this one overwrites
    tl.store(own + target * WIDTH, total.to(residuals.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def recall(
    residuals: tl.tensor,
    residuals_stride: tl.tensor,
    recalled: tl.tensor,
    recalled_stride: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The grid is (rows, residuals)."""
    row, first, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH, tl.arange(0, PADDED)
    own = residuals + row * residuals_stride + first + column
    found = recalled + row * recalled_stride
    inside = column < WIDTH
    values = tl.load(own, mask=inside, other=0.0).to(tl.float32)
    key = tl.load(found + first + column, mask=inside, other=0.0).to(tl.float32)
    match = tl.sum(values * tl.load(weights + first + column, mask=inside, other=0.0) * key)
    match /= tl.sqrt(tl.sum(values * values) / WIDTH + eps) * tl.sqrt(tl.sum(key * key) + eps * WIDTH)
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    value = tl.load(found + _RESIDUALS * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    values += tl.sigmoid(tl.where(match < 0, -root, root)) * value
    tl.store(own, values.to(residuals.dtype.element_ty), mask=inside)
