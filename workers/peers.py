"""The workers that share a model, and the one collective between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from tf_actor.workers.entry import LostPeer


@dataclass(frozen=True)
class Peers:
    rank: int = 0
    size: int = 1

    def gather_columns(self, matrix: Tensor, shares: Sequence[range]) -> None:
        """Fill in the columns that the other ranks computed. Uneven shares are padded to the widest."""
        mine = shares[self.rank]
        sent = matrix.new_empty(len(matrix), max(map(len, shares)))
        sent[:, : len(mine)] = matrix[:, mine.start : mine.stop]
        received = matrix.new_empty(self.size, *sent.shape)
        with losing_peers():
            dist.all_gather(list(received), sent)
        for rank, share in enumerate(shares):
            if rank != self.rank:
                matrix[:, share.start : share.stop] = received[rank, :, : len(share)]


@contextmanager
def losing_peers() -> Iterator[None]:
    """torch.distributed reports every failure of the group as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise LostPeer(str(error).partition("\n")[0]) from error
