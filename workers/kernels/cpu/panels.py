"""Laying weights out in panels of 32 output columns, in the order that `tile` reads them."""

import torch
from torch import Tensor

from tf_actor.workers.formats.quantised import Encoding, Matrix, Quantised, pad_rows
from tf_actor.workers.kernels.cpu.simd import LANES
from tf_actor.workers.kernels.cpu.tile import FP4_FACTOR, FP8_FACTOR, PANEL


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
    """Each group of a panel is its scales, then its codes."""
    codes, scales = matrix.codes.view(torch.uint8), matrix.scales
    if matrix.encoding == Encoding.MXFP4:
        nibbles = as_panels(torch.stack([codes & 15, codes >> 4], dim=2).flatten(1))
        codes = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
        scales = (torch.exp2(scales.float() - 127) * FP4_FACTOR).bfloat16()
    elif matrix.encoding in (Encoding.INT8, Encoding.FP8):
        codes = as_panels(torch.nn.functional.pad(codes, (0, -codes.shape[1] % matrix.group)))
        scales = scales * FP8_FACTOR if matrix.encoding == Encoding.FP8 else scales
    else:
        raise ValueError(f"The CPU has no layout for the encoding {matrix.encoding!r}.")
    scale_bytes = as_panels(scales).flatten(2).contiguous().view(torch.uint8)
    return torch.cat([scale_bytes, codes.reshape(*scale_bytes.shape[:2], -1)], dim=2)
