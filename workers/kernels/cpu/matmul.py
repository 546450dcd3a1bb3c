"""The kernels that read weights, which `panels` has laid out."""

from typing import Any

import torch

from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.kernels.cpu.compiler import Floats, Halves, Ints, Kernel, helper
from tf_actor.workers.kernels.cpu.simd import (
    LANES,
    Vector,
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
from tf_actor.workers.kernels.cpu.tile import (
    ONE_PASS_ROWS,
    PANEL,
    TILE_ROWS,
    product_bfloat16,
    product_float16,
    product_float32,
    product_fp4,
    product_fp8,
    product_int8,
)

_BFLOAT16, _FLOAT16, _FLOAT32 = range(-3, 0)
_INT8, _FP8, _MXFP4 = Encoding.INT8.value, Encoding.FP8.value, Encoding.MXFP4.value
STORAGE: dict[torch.dtype | Encoding, int] = {
    torch.bfloat16: _BFLOAT16,
    torch.float16: _FLOAT16,
    torch.float32: _FLOAT32,
    Encoding.INT8: _INT8,
    Encoding.FP8: _FP8,
    Encoding.MXFP4: _MXFP4,
}
"""A kernel cannot raise, so this lists only what `multiply` has a branch for."""

WRITE, ADD, GELU, GATE, CLAMPED_GATE = range(5)
"""What becomes of a panel's sums."""

_PREFETCH_HALVES = 4096


@helper
def _multiply_groups(
    x: Any,
    x_stride: int,
    rows: int,
    panel: Any,
    storage: int,
    depth: int,
    group: int,
    out: Any,
    ahead: Any,
    tiles: int,
) -> None:
    """Each group's sum is a chain of its own. They are scaled and added in order."""
    scale_halves, row_halves = (PANEL, PANEL // 4) if storage == _MXFP4 else (2 * PANEL, PANEL // 2)
    for first in range(0, depth, group):
        codes, count = panel + scale_halves, min(group, depth - first)
        if storage == _INT8:
            product_int8(x + first, x_stride, rows, codes, count, out, PANEL, first > 0, ahead, tiles)
        elif storage == _MXFP4:
            product_fp4(x + first, x_stride, rows, codes, count, out, PANEL, first > 0, ahead, tiles)
        else:
            product_fp8(x + first, x_stride, rows, codes, count, out, PANEL, first > 0, ahead, tiles)
        panel, ahead = codes + group * row_halves, ahead + (scale_halves + group * row_halves) // tiles


@helper
def sum_of_parts(first: Any, part_stride: int, count: int, columns: int) -> Vector:
    total: Vector = load_first(first, columns)
    for part in range(1, count):
        total = total + load_first(first + part * part_stride, columns)
    return total


@helper
def _times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - larger(of, splat(-88.0))))


@helper
def _gelu(x: Vector) -> Vector:
    """(1 + tanh(y)) / 2 is the sigmoid of 2y."""
    return _times_sigmoid(x, splat(1.5957691216057308) * (x + splat(0.044715) * x * x * x))


@helper
def _clamped(gate: Vector, up: Vector, limit: float) -> tuple[Vector, Vector]:
    top = splat(limit)
    return where_at_least(gate, top, top, gate), larger(splat(-limit), where_at_least(up, top, top, up))


@helper
def _clamped_gate(gate: Vector, up: Vector, alpha: float, limit: float) -> Vector:
    gate, up = _clamped(gate, up, limit)
    return _times_sigmoid(gate, gate * splat(alpha)) * (up + splat(1.0))


@helper
def _finish_row(sums: Any, bias: Any, biased: int, ending: int, clamp: Any, out: Any, columns: int) -> None:
    low, high = load(sums), load(sums + LANES)
    if biased:
        low, high = low + load(bias), high + load(bias + LANES)
    if ending >= GATE:
        gated = _times_sigmoid(low, low) * high if ending == GATE else _clamped_gate(low, high, *clamp)
        store_first(out, gated, columns)
        return
    if ending == ADD:
        low, high = load_first(out, columns) + low, load_first(out + LANES, columns - LANES) + high
    elif ending == GELU:
        low, high = _gelu(low), _gelu(high)
    store_first(out, low, columns)
    store_first(out + LANES, high, columns - LANES)


@Kernel
def multiply(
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
    storage: int,
    experts: int,
    panels: int,
    panel_halves: int,
    depth: int,
    group: int,
    bias: Floats,
    biased: int,
    ending: int,
    alpha_bits: int,
    limit_bits: int,
    out: Floats,
    out_part_stride: int,
    out_stride: int,
    outputs: int,
) -> None:
    """An item is one block of rows times one panel. If `routed`, `blocks` names each block's rows and expert."""
    part, block, index = item // part_items, item % part_items // panels, item % panels
    column = index * (LANES if ending >= GATE else PANEL)
    x, out, index = x + part * x_part_stride, out + part * out_part_stride, index + part * experts * panels
    first, end = block * block_rows, min(rows, (block + 1) * block_rows)
    if routed:
        first, end = blocks[3 * block], blocks[3 * block] + blocks[3 * block + 1]
        index += blocks[3 * block + 2] * panels
    if column >= outputs:  # an expert's padding
        return
    panel, clamp = weight + index * panel_halves, (float_from_bits(alpha_bits), float_from_bits(limit_bits))
    tiles = -(-(end - first) // TILE_ROWS)
    for row in range(first, end, TILE_ROWS):
        count, source = min(TILE_ROWS, end - row), x + row * x_stride
        # One pass streams this panel from memory. Several find it cached, and each fetches a part of the next.
        share = panel_halves * ((row - first) // TILE_ROWS) // tiles
        ahead = panel + (_PREFETCH_HALVES if end - first <= ONE_PASS_ROWS else panel_halves + share)
        if storage == _BFLOAT16:
            product_bfloat16(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead, tiles)
        elif storage == _FLOAT16:
            product_float16(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead, tiles)
        elif storage == _FLOAT32:
            product_float32(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead, tiles)
        else:
            _multiply_groups(source, x_stride, count, panel, storage, depth, group, scratch, ahead, tiles)
        for offset in range(count):
            sums, target = scratch + offset * PANEL, out + ((row + offset) * out_stride + column)
            _finish_row(sums, bias + index * PANEL, biased, ending, clamp, target, outputs - column)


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
    limit_bits: int,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    """The gate of two products that were made apart."""
    for at in range(0, width, LANES):
        gate = load_first(gates + (row * gates_stride + at), width - at)
        gate, up = _clamped(
            gate, load_first(ups + (row * ups_stride + at), width - at), float_from_bits(limit_bits)
        )
        store_first(out + (row * out_stride + at), _times_sigmoid(gate, gate) * up, width - at)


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
