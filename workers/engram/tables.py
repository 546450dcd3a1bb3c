"""A table on the disk. The page cache keeps the rows that are read often, and gives way when memory is short."""

import mmap
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tf_actor.protocol.deepseek import ENGRAM_GROUP, Engram
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.shards import locate


class Table:
    def __init__(self, folder: Path, engram: Engram, layer: int) -> None:
        name, rows = f"layers.{layer}.engram.embed", engram.rows[engram.layers.index(layer)]
        self._codes = _map(folder, f"{name}.weight", "F8_E4M3", (rows, engram.width))
        self._scales = _map(folder, f"{name}.scale", "F8_E8M0", (rows, engram.width // ENGRAM_GROUP))

    def read(self, rows: NDArray[np.int64], out: Tensor) -> None:
        """For any thread. `take` lets go of the GIL while it waits for the disk."""
        codes = torch.from_numpy(self._codes.take(rows, axis=0)).view(torch.float8_e4m3fn)
        scales = torch.from_numpy(self._scales.take(rows, axis=0)).view(torch.float8_e8m0fnu)
        out.copy_((codes.float().view(*scales.shape, ENGRAM_GROUP) * scales.float()[..., None]).view_as(out))


def _map(folder: Path, name: str, dtype: str, shape: tuple[int, int]) -> NDArray[np.uint8]:
    stored = locate(folder, {name}).get(name)
    if stored is None:
        raise OperatorError(f"No whole shard in {folder} holds {name}. See --engram.")
    if (stored.entry.dtype, stored.entry.shape) != (dtype, shape):
        raise OperatorError(
            f"{name} in {stored.path} is {stored.entry.dtype} {stored.entry.shape}, but must be {dtype} {shape}."
        )
    with stored.path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch a thousand times what is needed
    return np.frombuffer(memory, np.uint8, shape[0] * shape[1], stored.offset).reshape(shape)
