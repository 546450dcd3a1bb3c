"""Laying weights out in panels of 32 output columns, in the order that their products read them."""

import torch
from torch import Tensor

from tf_actor.workers.formats.quantised import (
    CODE_BITS,
    Encoding,
    Matrix,
    Quantised,
    pad_columns,
    pad_rows,
    split_nibbles,
)
from tf_actor.workers.kernels.cpu.floats import FP4_FACTOR, FP8_FACTOR
from tf_actor.workers.kernels.cpu.integers import STEP_INPUTS
from tf_actor.workers.kernels.cpu.simd import LANES
from tf_actor.workers.kernels.cpu.tile import PANEL


def interleave_gated(gate_and_up: list[Tensor]) -> Tensor:
    """A gated panel holds 16 gate columns, then their 16 up columns."""
    halves = [torch.unflatten(pad_rows(matrix, LANES), 0, (-1, LANES)) for matrix in gate_and_up]
    return torch.stack(halves, dim=1).flatten(0, 2)


def as_panels(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Quantised):
        return _as_scaled_panels(matrix)
    halves = torch.unflatten(pad_rows(matrix, PANEL), 0, (-1, 2, LANES))
    return halves.permute(0, 3, 2, 1) if matrix.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


def _as_scaled_panels(matrix: Quantised) -> Tensor:
    """Each group of a panel is its scales, its zero points if it has any, and its codes."""
    headers = [as_panels(each).flatten(2).contiguous().view(torch.uint8) for each in _headers(matrix)]
    return torch.cat([*headers, _codes(matrix).reshape(*headers[0].shape[:2], -1)], dim=2)


def _headers(matrix: Quantised) -> list[Tensor]:
    scales, encoding = matrix.scales, matrix.encoding
    if encoding in (Encoding.MXFP4, Encoding.NVFP4):
        floats = scales.view(torch.float8_e8m0fnu if encoding == Encoding.MXFP4 else torch.float8_e4m3fn)
        return [(floats.float() * FP4_FACTOR).bfloat16()]
    if encoding in (Encoding.UINT4, Encoding.UINT8):
        middles = torch.full_like(scales, 1 << CODE_BITS[encoding] - 1, dtype=torch.uint8)
        return [scales.float(), middles if matrix.zeros is None else matrix.zeros]
    if encoding in (Encoding.INT4, Encoding.INT8, Encoding.FP8):
        return [scales * FP8_FACTOR if encoding == Encoding.FP8 else scales]
    raise ValueError(f"The CPU has no layout for the encoding {encoding!r}.")


def _codes(matrix: Quantised) -> Tensor:
    codes = matrix.codes.view(torch.uint8)
    if CODE_BITS[matrix.encoding] == 8:
        return as_panels(pad_columns(codes, matrix.group))
    nibbles = as_panels(pad_columns(split_nibbles(codes), matrix.group))
    paired = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
    return torch.unflatten(paired, 1, (-1, STEP_INPUTS)).mT if matrix.encoding == Encoding.INT4 else paired
