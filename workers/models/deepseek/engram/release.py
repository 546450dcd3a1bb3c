"""Tables of another release have the right shapes and give garbage. The small tensors beside them tell."""

import logging
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import Engram
from tf_actor.protocol.families.shards import Shards, Stored, locate

log = logging.getLogger(__name__)


def check_release(engram: Engram, pack: Path, tables: Path) -> None:
    """The folders are one if the tables' shards were copied in among the pack's."""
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
