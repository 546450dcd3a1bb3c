"""The kernels that read weights, which `panels` has laid out."""

from functools import cache
from typing import Any

import torch

from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.kernels.cpu import floats, integers
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.experts import block_of
from tf_actor.workers.kernels.cpu.floats import product_widened
from tf_actor.workers.kernels.cpu.simd import (
    LANES,
    Vector,
    as_halves,
    exp,
    float_from_bits,
    larger,
    load,
    load_first,
    load_half,
    splat,
    store_first,
    where_at_least,
)
from tf_actor.workers.kernels.cpu.team import SCRATCH_FLOATS
from tf_actor.workers.kernels.cpu.tile import PANEL, TileProduct

_BFLOAT16, _FLOAT16, _FLOAT32 = range(3)
TABLE_STORAGE = {torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16, torch.float32: _FLOAT32}
PRODUCTS: dict[torch.dtype | Encoding, TileProduct] = {
    torch.bfloat16: floats.BFLOAT16,
    torch.float16: floats.FLOAT16,
    torch.float32: floats.FLOAT32,
    Encoding.INT8: floats.INT8,
    Encoding.UINT8: floats.UINT8,
    Encoding.UINT4: floats.UINT4,
    Encoding.INT4: integers.INT4,
    Encoding.FP8: floats.FP8,
    Encoding.MXFP4: floats.FP4,
    Encoding.NVFP4: floats.FP4,
}

WRITE, ADD, GELU, GATE, GELU_GATE, CLAMPED_GATE = range(6)
"""What becomes of a panel's sums."""

_PREFETCH_INPUTS = 128
"""A pass that streams from memory fetches so far ahead in the panel."""
_LEAST_WIDENED_TILES, _MOST_WIDENED_INPUTS = 4, SCRATCH_FLOATS // PANEL
"""With so many tiles of rows, it pays to unpack a panel's codes once, into the thread's scratch."""


@helper
def sum_of_parts(first: Any, part_stride: int, count: int, columns: int) -> Vector:
    total: Vector = load_first(first, columns)
    for part in range(1, count):
        total = total + load_first(first + part * part_stride, columns)
    return total


@helper
def times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - larger(of, splat(-88.0))))


@helper
def _gelu(x: Vector) -> Vector:
    """(1 + tanh(y)) / 2 is the sigmoid of 2y."""
    return times_sigmoid(x, splat(1.5957691216057308) * (x + splat(0.044715) * x * x * x))


@helper
def _gate(gate: Vector, up: Vector, ending: int, clamp: tuple[float, float, float]) -> Vector:
    if ending == GATE:
        return times_sigmoid(gate, gate) * up
    if ending == GELU_GATE:
        return _gelu(gate) * up
    alpha, top, offset = splat(clamp[0]), splat(clamp[1]), splat(clamp[2])
    gate, up = (
        where_at_least(gate, top, top, gate),
        larger(splat(-clamp[1]), where_at_least(up, top, top, up)),
    )
    return times_sigmoid(gate, gate * alpha) * (up + offset)


@helper
def _finish_row(low: Vector, high: Vector, ending: int, clamp: Any, out: Any, columns: int) -> None:
    if ending >= GATE:
        store_first(out, _gate(low, high, ending, clamp), columns)
        return
    if ending == ADD:
        low, high = load_first(out, columns) + low, load_first(out + LANES, columns - LANES) + high
    elif ending == GELU:
        low, high = _gelu(low), _gelu(high)
    store_first(out, low, columns)
    store_first(out + LANES, high, columns - LANES)


@helper
def _unpack_clamp(alpha_bits: int, limit_bits: int, offset_bits: int) -> tuple[float, float, float]:
    return float_from_bits(alpha_bits), float_from_bits(limit_bits), float_from_bits(offset_bits)


# `multiplier` gives each of its kernels their own values of these.
_product, _widen, _WIDENS, _TILE_ROWS, _ONE_PASS_ROWS = (
    floats.INT8.function,
    floats.INT8.function,
    False,
    0,
    0,
)


@cache
def multiplier(product: TileProduct) -> Kernel:
    """Each product has a kernel of its own, so that a server compiles only those that its model needs."""
    functions = {"_product": product.function, "_widen": product.widen, "_WIDENS": bool(product.widen)}
    rows = {"_TILE_ROWS": product.tile_rows, "_ONE_PASS_ROWS": product.one_pass_rows}
    return Kernel.variant(_multiply, product.name, functions | rows)


def _multiply(
    item: int,
    scratch: Floats,
    part_items: int,
    x: Floats,
    x_part_stride: int,
    x_stride: int,
    rows: int,
    block_rows: int,
    blocks: Ints,
    routed: int,
    weight: Halves,
    experts: int,
    panels: int,
    panel_halves: int,
    depth: int,
    group: int,
    factors: Floats,
    factored: int,
    bias: Floats,
    biased: int,
    ending: int,
    alpha_bits: int,
    limit_bits: int,
    offset_bits: int,
    out: Floats,
    out_part_stride: int,
    out_stride: int,
    outputs: int,
) -> None:
    """An item is one block of rows times one panel. If `routed`, `blocks` names each block's rows and expert."""
    part, index = item // part_items, item % panels
    first, end, expert = block_of(item % part_items // panels, rows, block_rows, blocks, routed)
    column = index * (LANES if ending >= GATE else PANEL)
    if column >= outputs or first >= end:  # an expert's padding, or an empty block
        return
    x, out, index = (
        x + part * x_part_stride,
        out + part * out_part_stride,
        index + (part * experts + expert) * panels,
    )
    panel, clamp = weight + index * panel_halves, _unpack_clamp(alpha_bits, limit_bits, offset_bits)
    factors, bias = factors + index * PANEL, bias + index * PANEL
    tiles = -(-(end - first) // _TILE_ROWS)
    wide, is_widened = as_halves(scratch + _TILE_ROWS * PANEL), False
    if _WIDENS:  # Numba drops this branch if it is false, and so never looks for `_widen`
        is_widened = tiles >= _LEAST_WIDENED_TILES and depth <= _MOST_WIDENED_INPUTS
        if is_widened:
            _widen(panel, depth, group, wide)
    for row in range(first, end, _TILE_ROWS):
        count = min(_TILE_ROWS, end - row)
        # One pass streams this panel from memory. Several find it cached, and each fetches a part of the next.
        share = panel_halves * ((row - first) // _TILE_ROWS) // tiles
        ahead = panel + (
            panel_halves * _PREFETCH_INPUTS // depth
            if end - first <= _ONE_PASS_ROWS
            else panel_halves + share
        )
        source = x + row * x_stride
        if _WIDENS and is_widened:
            product_widened(
                source, x_stride, count, wide, depth, group, scratch, PANEL, False, ahead, 2 * tiles
            )
        else:
            _product(source, x_stride, count, panel, depth, group, scratch, PANEL, False, ahead, tiles)
        for offset in range(count):
            low, high = load(scratch + offset * PANEL), load(scratch + (offset * PANEL + LANES))
            if factored:
                low, high = low * load(factors), high * load(factors + LANES)
            if biased:
                low, high = low + load(bias), high + load(bias + LANES)
            _finish_row(
                low, high, ending, clamp, out + ((row + offset) * out_stride + column), outputs - column
            )


@Kernel
def add_parts(
    row: int,
    scratch: Floats,
    parts: Floats,
    part_stride: int,
    stride: int,
    count: int,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    for at in range(0, width, LANES):
        target = out + (row * out_stride + at)
        total = sum_of_parts(parts + (row * stride + at), part_stride, count, width - at)
        store_first(target, load_first(target, width - at) + total, width - at)


@Kernel
def activate(
    row: int,
    scratch: Floats,
    gates: Floats,
    gates_stride: int,
    ups: Floats,
    ups_stride: int,
    ending: int,
    alpha_bits: int,
    limit_bits: int,
    offset_bits: int,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    """The gate of two products that were made apart."""
    clamp = _unpack_clamp(alpha_bits, limit_bits, offset_bits)
    for at in range(0, width, LANES):
        gate = load_first(gates + (row * gates_stride + at), width - at)
        up = load_first(ups + (row * ups_stride + at), width - at)
        store_first(out + (row * out_stride + at), _gate(gate, up, ending, clamp), width - at)


@Kernel
def look_up(
    row: int,
    scratch: Floats,
    table: Halves,
    storage: int,
    width: int,
    tokens: Ints,
    context: int,
    slots: Ints,
    positions: Ints,
    out: Floats,
    out_stride: int,
) -> None:
    """Read a token's embedding out of the panels, so that a tied output matrix needs no second copy."""
    token = tokens[slots[row] * context + positions[row]]
    start, column = token // PANEL * width * PANEL, token % PANEL
    target = out + row * out_stride
    for index in range(width):
        at = start + index * PANEL
        if storage == _BFLOAT16:
            target[index] = float_from_bits(table[at + column % LANES * 2 + column // LANES] << 16)
        elif storage == _FLOAT16:
            target[index] = load_half(table + (at + column))
        else:
            target[index] = float_from_bits(table[2 * (at + column)] | table[2 * (at + column) + 1] << 16)
