"""Weights packed in panels of 32 output columns, and the kernels that read them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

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
)
from tf_actor.workers.kernels.cpu.tile import (
    PANEL,
    SCALE_HALVES,
    TILE_ROWS,
    product_bfloat16,
    product_float16,
    product_float32,
    product_int8,
)
from tf_actor.workers.kernels.quantised import Matrix, Quantised

_BFLOAT16, _FLOAT16, _FLOAT32, _INT8 = range(4)
STORAGE = {torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16, torch.float32: _FLOAT32, torch.int8: _INT8}

WRITE, ADD, GATE = range(3)
"""What becomes of a panel's sums. A gated panel holds 16 gate columns, then their 16 up columns."""

_PREFETCH_HALVES = 1024


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[0] % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


def interleave_gated(gate: Matrix, up: Matrix) -> Matrix:
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return _interleave(gate, up)
    assert isinstance(gate, Quantised) and isinstance(up, Quantised)
    return replace(gate, codes=_interleave(gate.codes, up.codes), scales=_interleave(gate.scales, up.scales))


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    halves = [torch.unflatten(pad_rows(matrix, LANES), 0, (-1, LANES)) for matrix in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)


def as_panels(matrix: Matrix) -> Tensor:
    """[outputs, inputs] in the order that `tile` reads."""
    if isinstance(matrix, Quantised):
        return _as_scaled_panels(matrix)
    halves = torch.unflatten(pad_rows(matrix, PANEL), 0, (-1, 2, LANES))
    return halves.permute(0, 3, 2, 1) if matrix.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


def _as_scaled_panels(matrix: Quantised) -> Tensor:
    """Each group of a panel is its scales, then its codes."""
    codes = torch.nn.functional.pad(matrix.codes, (0, -matrix.shape[1] % matrix.group))
    scales = as_panels(matrix.scales).flatten(2).contiguous().view(codes.dtype)
    return torch.cat([scales, as_panels(codes).reshape(*scales.shape[:2], -1)], dim=2)


@helper
def _multiply_groups(
    x: Any, x_stride: int, rows: int, panel: Any, depth: int, group: int, out: Any, ahead: int
) -> None:
    """Each group's sum is a chain of its own. They are scaled and added in order."""
    for first in range(0, depth, group):
        codes = panel + SCALE_HALVES
        product_int8(
            x + first, x_stride, rows, codes, min(group, depth - first), out, PANEL, first > 0, codes + ahead
        )
        panel = codes + group * PANEL // 2


@helper
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - larger(x, splat(-88.0))))


@helper
def _finish_row(sums: Any, bias: Any, biased: int, ending: int, out: Any, columns: int) -> None:
    low, high = load(sums), load(sums + LANES)
    if biased:
        low, high = low + load(bias), high + load(bias + LANES)
    if ending == GATE:
        store_first(out, _silu(low) * high, columns)
        return
    if ending == ADD:
        low, high = load_first(out, columns) + low, load_first(out + LANES, columns - LANES) + high
    store_first(out, low, columns)
    store_first(out + LANES, high, columns - LANES)


@Kernel
def multiply(
    item: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    rows: int,
    block_rows: int,
    weight: Halves,
    storage: int,
    panels: int,
    panel_halves: int,
    depth: int,
    group: int,
    bias: Floats,
    biased: int,
    ending: int,
    out: Floats,
    out_stride: int,
    outputs: int,
) -> None:
    """An item is one block of rows times one panel."""
    block, index = item // panels, item % panels
    panel = weight + index * panel_halves
    column = index * (LANES if ending == GATE else PANEL)
    first, end = block * block_rows, min(rows, (block + 1) * block_rows)
    for row in range(first, end, TILE_ROWS):
        count, source = min(TILE_ROWS, end - row), x + row * x_stride
        # The first tile streams this panel from memory. The others find it cached, and fetch the next.
        distance = _PREFETCH_HALVES if row == first else panel_halves
        ahead = panel + distance
        if storage == _INT8:
            _multiply_groups(source, x_stride, count, panel, depth, group, scratch, distance)
        elif storage == _BFLOAT16:
            product_bfloat16(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead)
        elif storage == _FLOAT16:
            product_float16(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead)
        else:
            product_float32(source, x_stride, count, panel, depth, scratch, PANEL, False, ahead)
        for offset in range(count):
            target = out + ((row + offset) * out_stride + column)
            _finish_row(
                scratch + offset * PANEL, bias + index * PANEL, biased, ending, target, outputs - column
            )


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
