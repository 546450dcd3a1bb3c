"""The plain matrix that an EXL3 matrix stands for, read bit by bit."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tf_actor.workers.selftest.checkpoints.deepseek import MUL1


def inner_matrix(tiles: Tensor) -> Tensor:
    """float16 [inputs, outputs], before any rotation."""
    down, across, bits = tiles.shape[0], tiles.shape[1], tiles.shape[2] // 16
    ring = np.unpackbits(tiles.numpy().view("<u4").astype(">u4").view(np.uint8), axis=2)
    windows = (np.arange(1, 257)[:, None] * bits - 16 + np.arange(16)) % (256 * bits)
    states = np.packbits(ring[:, :, windows], axis=3).copy().view(">u2")[..., 0].astype(np.uint32)
    byte_sums = np.ascontiguousarray(states * np.uint32(MUL1))[..., None].view(np.uint8).sum(3)
    step, offset = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float64)
    values = torch.from_numpy(((1024 + byte_sums) * step + offset).astype(np.float16))
    # A tensor core's order: eight columns, four pairs of rows, the halves of columns and of rows, and the pair.
    by_lane = values.reshape(down, across, 8, 4, 2, 2, 2)
    return by_lane.permute(0, 5, 3, 6, 1, 4, 2).reshape(16 * down, 16 * across)


def plain_matrix(stored: Mapping[str, Tensor]) -> Tensor:
    """float64 [outputs, inputs]."""
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    while len(hadamard) < 128:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard) / 2**0.5
    inner = inner_matrix(stored["trellis"]).double()
    left, right = (torch.kron(torch.eye(size // 128), hadamard) for size in inner.shape)
    return (stored["suh"][:, None] * (left @ inner @ right) * stored["svh"]).T
