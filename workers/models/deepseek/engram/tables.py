"""Engram's tables, stored or random, and the check that stored ones belong to the model."""

import logging
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import ENGRAM_GROUP, Engram
from tf_actor.protocol.families.shards import Shards, Stored, locate
from tf_actor.workers.noise import centred, scramble, seed_of

log = logging.getLogger(__name__)

_BYTES = 256


class Table:
    """It stays on the disk. The page cache keeps the rows that are read often, and gives way when memory is short."""

    fewest_rows = 4
    """A thread takes at least so many. A disk is fast only with many reads under way."""

    def __init__(self, stored: Mapping[str, Stored], layer: int) -> None:
        self._codes, self._scales = (
            _map(stored[f"layers.{layer}.engram.embed.{part}"]) for part in ("weight", "scale")
        )
        every = torch.arange(_BYTES, dtype=torch.uint8)
        products = every.view(torch.float8_e8m0fnu).float().outer(every.view(torch.float8_e4m3fn).float())
        self._products = products.bfloat16().view(torch.int16).flatten().numpy()
        """These are the bits of each scale times each code."""

    def read(self, rows: NDArray[np.int64], out: Tensor) -> None:
        """Any thread may call this. `take` lets go of the GIL while it waits for the disk.

        A stream's reads are tiny, and on so little torch's calls take many times as long as numpy's.
        """
        codes, scales = self._codes.take(rows, axis=0), self._scales.take(rows, axis=0)
        pairs = codes + scales.astype(np.intp).repeat(ENGRAM_GROUP, axis=1) * _BYTES
        self._products.take(pairs, out=out.view(torch.int16).numpy(), mode="clip")


class RandomTable:
    """Its rows are made up as they are asked for, so that it takes no disk."""

    fewest_rows = 1024

    def __init__(self, layer: int) -> None:
        self._seed = seed_of(f"layers.{layer}.engram.embed")

    def read(self, rows: NDArray[np.int64], out: Tensor) -> None:
        """Any thread may call this."""
        words = out.shape[1] // torch.int64.itemsize
        places = torch.from_numpy(rows)[:, None] * words + torch.arange(words)
        out.copy_(centred(scramble(places.add_(self._seed)).view(torch.uint8), 1.0))


def _map(stored: Stored) -> NDArray[np.uint8]:
    with stored.path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch a thousand times what is needed
    return np.ndarray(stored.entry.shape, np.uint8, memory, stored.offset)


def check_release(engram: Engram, pack: Path, tables: Path) -> None:
    """Tables of another release have the right shapes and give garbage. The small tensors beside them tell.

    The folders are one if the tables' shards were copied in among the pack's.
    """
    ours, theirs = locate(pack, engram.release_marks), Shards(tables).copies
    for name, mark in ours.items():
        for other in theirs.get(name, ()):
            if not _are_one(_read(mark), _read(other)):
                raise OperatorError(
                    f"The Engram tables are of another release than the model: {name} differs between "
                    f"{other.path} and {mark.path}. Give --engram the release that the model was made from."
                )
    if not theirs.keys() >= ours.keys():
        log.warning(
            "%s lacks Engram's q_weight or k_weight, so its tables' release cannot be checked.", tables
        )


def _read(stored: Stored) -> Tensor:
    with safe_open(stored.path, framework="pt", backend="pread") as file:  # it may be too large to map
        tensor: Tensor = file.get_tensor(stored.name)
    return tensor


def _are_one(first: Tensor, second: Tensor) -> bool:
    """A quantiser may have passed them through either 16-bit type, and stores them in a type of its choice."""
    return any(torch.equal(first.to(dtype), second.to(dtype)) for dtype in (torch.bfloat16, torch.float16))
