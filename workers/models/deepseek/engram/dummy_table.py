"""An Engram table whose rows are made up as they are asked for, so that it takes no disk."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tf_actor.workers.noise import centred, scramble, seed_of


class RandomTable:
    def __init__(self, layer: int) -> None:
        self._seed = seed_of(f"layers.{layer}.engram.embed")

    def read(self, rows: NDArray[np.int64], out: Tensor) -> None:
        """Any thread may call this."""
        words = out.shape[1] // torch.int64.itemsize
        places = torch.from_numpy(rows)[:, None] * words + torch.arange(words)
        out.copy_(centred(scramble(places.add_(self._seed)).view(torch.uint8), 1.0))
