"""Gating heads, and rotating a part of each by a row's coordinates. The grids are (rows, tiles of heads)."""

import triton
import triton.language as tl

# Alignment decides how a head is spread over threads, and so the order of its sum. Hence one variant for all.
_GATING = ["x", "x_stride", "heads", "gates", "head_stride", "gates_stride", "gain"]
_ROTATING = ["x", "x_stride", "queries", "keys", "gains", "coordinates", "out", "out_stride"]


@triton.jit(do_not_specialize=_GATING, do_not_specialize_on_alignment=_GATING)
def gate(
    x: tl.tensor,
    x_stride: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    head_stride: tl.tensor,
    gates_stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    GATE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    inside, places = (head < heads) & (column < WIDTH), x + row * x_stride + head * WIDTH + column
    values = tl.load(places, mask=inside, other=0.0).to(tl.float32)
    own_gates = gates + row * gates_stride + head * head_stride + column * (GATE_WIDTH > 1)
    opening = tl.load(own_gates, mask=inside, other=0.0).to(tl.float32)
    if gain is not None:
        scale = 1.0 / tl.sqrt(tl.sum(values * values, axis=1) / WIDTH + eps)
        values = values * scale[:, None] * tl.load(gain + column, mask=column < WIDTH, other=0.0) * opening
    tl.store(places, (values * tl.sigmoid(opening)).to(x.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=_ROTATING, do_not_specialize_on_alignment=_ROTATING)
def rotate(
    x: tl.tensor,
    x_stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    table: tl.tensor,
    axes: tl.tensor,
    coordinates: tl.tensor,
    coordinates_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    inside, is_normed = (head < queries + 2 * keys) & (column < WIDTH), head < queries + keys
    source, own_gains = (
        x + row * x_stride + (head + tl.minimum(head, queries)) * WIDTH,
        gains + (head >= queries) * WIDTH,
    )
    values = tl.load(source + column, mask=inside, other=0.0).to(tl.float32)
    scale = (1.0 / tl.sqrt(tl.sum(values * values, axis=1) / WIDTH + eps))[:, None]
    normed = values * scale * tl.load(own_gains + column, mask=inside, other=0.0)

    turns, pair, other = column < 2 * PAIRS, column % PAIRS, (column + PAIRS) % (2 * PAIRS)
    partners = (
        tl.load(source + other, mask=inside, other=0.0).to(tl.float32) * scale * tl.load(own_gains + other)
    )
    position = tl.load(coordinates + row * coordinates_stride + tl.load(axes + pair))
    angles = table + position.to(tl.int64) * (2 * PAIRS) + pair
    turned = normed * tl.load(angles) + tl.where(column < PAIRS, -partners, partners) * tl.load(
        angles + PAIRS
    )

    result = tl.where(is_normed, tl.where(turns, turned, normed), values)
    tl.store(out + row * out_stride + head * WIDTH + column, result.to(out.dtype.element_ty), mask=inside)
