"""Normalising and scaling rows and heads."""

import triton
import triton.language as tl

from tf_actor.workers.kernels.cuda.matmul import sum_of_parts

_ADDRESSING = ["x", "x_stride", "picks", "picked", "gain", "bias", "out", "out_stride"]
_OF_PARTS = ["parts", "part_stride", "stride", "gain", "out", "out_stride"]
_OF_HEADS = ["x", "x_stride", "heads", "gains", "out", "out_stride"]


# Alignment decides how a row is spread over threads, and so the order of its sum. Hence one variant for all.
@triton.jit(do_not_specialize=_ADDRESSING, do_not_specialize_on_alignment=_ADDRESSING)
def normalise(
    x: tl.tensor,
    x_stride: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """This is a layer norm with `bias`, and otherwise an RMS norm."""
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    gains = tl.load(gain + column, mask=column < WIDTH, other=0.0)
    source = row
    if picked:
        source = tl.load(picks + row)
    values = tl.load(x + source.to(tl.int64) * x_stride + column, mask=column < WIDTH, other=0.0).to(
        tl.float32
    )
    if bias is not None:
        values = tl.where(column < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    scale = 1.0 / tl.sqrt(tl.sum(values * values) / WIDTH + eps)
    result = values * scale * gains
    if bias is not None:
        result += tl.load(bias + column, mask=column < WIDTH, other=0.0)
    tl.store(
        out + row.to(tl.int64) * out_stride + column, result.to(out.dtype.element_ty), mask=column < WIDTH
    )


@triton.jit(do_not_specialize=_OF_HEADS, do_not_specialize_on_alignment=_OF_HEADS)
def normalise_heads(
    x: tl.tensor,
    x_stride: tl.tensor,
    heads: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads)."""
    head, column = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, PADDED)[None, :]
    inside, places = (head < heads) & (column < WIDTH), head * WIDTH + column
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(x + row * x_stride + places, mask=inside, other=0.0).to(tl.float32)
    scale = 1.0 / tl.sqrt(tl.sum(values * values, axis=1) / WIDTH + eps)
    result = values * scale[:, None] * tl.load(gains + places, mask=inside, other=0.0)
    tl.store(out + row * out_stride + places, result.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=_OF_PARTS, do_not_specialize_on_alignment=_OF_PARTS)
def normalise_parts(
    parts: tl.tensor,
    part_stride: tl.tensor,
    stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    PARTS: tl.constexpr,
    ADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    targets, inside = out + row * out_stride + column, column < WIDTH
    values = sum_of_parts(parts + row * stride + column, part_stride, inside, PARTS)
    result = values * (1.0 / tl.sqrt(tl.sum(values * values) / WIDTH + eps))
    result *= tl.load(gain + column, mask=inside, other=0.0)
    if ADDING:
        result += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(targets, (result * scale).to(out.dtype.element_ty), mask=inside)


@triton.jit
def rescale(
    x: tl.tensor,
    x_stride: tl.tensor,
    factor: tl.tensor,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (rows, steps of columns)."""
    column = tl.program_id(1) * STEP + tl.arange(0, STEP)
    places = x + tl.program_id(0).to(tl.int64) * x_stride + column
    values = tl.load(places, mask=column < WIDTH, other=0.0).to(tl.float32)
    if CAPPED:
        falling = tl.exp(-2.0 * tl.maximum(values / factor, -20.0, propagate_nan=tl.PropagateNan.ALL))
        values = (1.0 - falling) / (1.0 + falling)
    tl.store(places, (values * factor).to(x.dtype.element_ty), mask=column < WIDTH)
