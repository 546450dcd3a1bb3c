"""The workers that share a model, and the collectives between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from tf_actor.workers.link import LostPeer

# torch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Peers:
    rank: int = 0
    size: int = 1

    def gather_slabs(self, slabs: Tensor) -> None:
        """Fill in a contiguous tensor, of which each rank in turn has computed an equal stretch."""
        whole = slabs.view(-1)
        with losing_peers():
            _all_gather(whole, whole.chunk(self.size)[self.rank])

    def of_every_rank(self, mine: Tensor) -> Tensor:
        """Return a row for each rank."""
        rows = mine.repeat(self.size, 1)
        if self.size > 1:
            self.gather_slabs(rows)
        return rows

    def gather_columns(self, matrix: Tensor, shares: Sequence[range]) -> None:
        """Fill in the columns that the other ranks computed. Uneven shares are padded to the widest."""
        mine, slabs = shares[self.rank], matrix.new_empty(self.size, len(matrix), max(map(len, shares)))
        slabs[self.rank, :, : len(mine)] = matrix[:, mine.start : mine.stop]
        self.gather_slabs(slabs)
        for rank, share in enumerate(shares):
            if rank != self.rank:
                matrix[:, share.start : share.stop] = slabs[rank, :, : len(share)]


@contextmanager
def losing_peers() -> Iterator[None]:
    """torch.distributed reports every failure of the group as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise LostPeer(str(error).partition("\n")[0]) from error
