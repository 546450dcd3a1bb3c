"""Random EXL3 matrices, and the plain ones that they stand for, read bit by bit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MARKS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def random_trellis(
    rng: np.random.RandomState,
    outputs: int,
    inputs: int,
    bits: int,
    size: float = 1.0,
    codebook: str = "mul1",
) -> dict[str, Tensor]:
    """Return an EXL3 matrix's tensors, by the ends of their names. A product is about `size` times its input."""

    def scales(count: int, mean: float) -> Tensor:
        return torch.from_numpy(rng.choice([-mean, mean], count) * rng.uniform(0.5, 1.5, count)).half()

    return {
        "trellis": torch.from_numpy(
            rng.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, 16 * bits), np.int16)
        ),
        "suh": scales(inputs, size / inputs**0.5),
        "svh": scales(outputs, 1),
    } | {
        name: torch.tensor(mark - 2**32, dtype=torch.int32)
        for name, mark in _MARKS.items()
        if name == codebook
    }


def inner_matrix(tiles: Tensor, codebook: str = "mul1") -> Tensor:
    """float16 [inputs, outputs], before any rotation."""
    down, across, bits = tiles.shape[0], tiles.shape[1], tiles.shape[2] // 16
    ring = np.unpackbits(tiles.numpy().view("<u4").astype(">u4").view(np.uint8), axis=2)
    windows = (np.arange(1, 257)[:, None] * bits - 16 + np.arange(16)) % (256 * bits)
    states = np.packbits(ring[:, :, windows], axis=3).copy().view(">u2")[..., 0].astype(np.uint32)
    values = torch.from_numpy(_decoded(states, codebook).astype(np.float16))
    # A tensor core's order: eight columns, four pairs of rows, the halves of columns and of rows, and the pair.
    by_lane = values.reshape(down, across, 8, 4, 2, 2, 2)
    return by_lane.permute(0, 5, 3, 6, 1, 4, 2).reshape(16 * down, 16 * across)


def _decoded(states: NDArray[np.uint32], codebook: str) -> Any:
    hashes = states * np.uint32(_MARKS[codebook]) if codebook in _MARKS else states * 89226354 + 64248484
    hashes = np.ascontiguousarray(hashes)[..., None]
    if codebook != "mul1":
        return (hashes & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).astype(np.float64).sum(3)
    step, offset = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float64)
    return (1024 + hashes.view(np.uint8).sum(3)) * step + offset


def plain_matrix(stored: Mapping[str, Tensor]) -> Tensor:
    """float64 [outputs, inputs]."""
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    while len(hadamard) < 128:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard) / 2**0.5
    inner = inner_matrix(
        stored["trellis"], next((name for name in _MARKS if name in stored), "3inst")
    ).double()
    left, right = (torch.kron(torch.eye(size // 128), hadamard) for size in inner.shape)
    plain: Tensor = stored["suh"][:, None] * (left @ inner @ right) * stored["svh"]
    return plain.T
