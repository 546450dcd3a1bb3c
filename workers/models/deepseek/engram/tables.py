"""A table on the disk. The page cache keeps the rows that are read often, and gives way when memory is short."""

import math
import mmap
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import ENGRAM_GROUP
from tf_actor.protocol.families.shards import Stored


class Table:
    def __init__(self, stored: Mapping[str, Stored], layer: int) -> None:
        self._codes, self._scales = (
            _map(stored[f"layers.{layer}.engram.embed.{part}"]) for part in ("weight", "scale")
        )

    def read(self, rows: NDArray[np.int64], out: Tensor) -> None:
        """Any thread may call this. `take` lets go of the GIL while it waits for the disk."""
        codes = torch.from_numpy(self._codes.take(rows, axis=0)).view(torch.float8_e4m3fn)
        scales = torch.from_numpy(self._scales.take(rows, axis=0)).view(torch.float8_e8m0fnu)
        out.copy_((codes.float().view(*scales.shape, ENGRAM_GROUP) * scales.float()[..., None]).view_as(out))


def _map(stored: Stored) -> NDArray[np.uint8]:
    with stored.path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch a thousand times what is needed
    return np.frombuffer(memory, np.uint8, math.prod(stored.entry.shape), stored.offset).reshape(
        stored.entry.shape
    )
