"""The product that ends a block, whose inputs are spread over the ranks and whose result they all need.

It is always summed in the same parts, each rounded by itself. Where each rank's inputs are whole parts, the rank
multiplies just those, and one collective shares the results. Otherwise the ranks gather the inputs, multiply every
part for some of the outputs, and gather those. The bits are the same.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.families.sharding import split, split_columns
from tf_actor.workers.kernels.interface import in_parts
from tf_actor.workers.models.builder import ROW_PADDING, Builder, Part, SharedBuffer


class _Views(NamedTuple):
    packed: Tensor
    """The parts have no gap between them, so that a collective needs no copy."""
    mine: Tensor
    results: Tensor


class Sums:
    def __init__(self, builder: Builder, source: SharedBuffer) -> None:
        """`source` holds the inputs."""
        spec, peers = builder.load.spec, builder.peers
        self._kernels, self._peers = builder.kernels, peers
        self.source, self._width = source, spec.hidden_size
        self._parts = parts = spec.summed_parts(source.whole.shape[1], builder.load.quantization)
        self._is_by_part = len(parts) % peers.size == 0 and source.shares == split(parts[-1].stop, peers.size)
        self._shares = split_columns(self._width, peers.size, spec.column_unit)
        if self._is_by_part:
            self._own, self.columns = split(len(parts), peers.size)[peers.rank], range(self._width)
        else:
            self._own, self.columns = range(len(parts)), self._shares[peers.rank]
        self.own_parts = tuple(parts[index] for index in self._own)
        """These are the inputs of each part that this rank multiplies."""
        shape = len(parts) * builder.load.max_rows, self._width + ROW_PADDING
        self._results = torch.zeros(shape, dtype=source.whole.dtype, device=source.whole.device)
        # Every layer asks for the same views, which take as long to make as a kernel does to launch.
        self._inputs = lru_cache(maxsize=2)(self._make_inputs)
        self._views = lru_cache(maxsize=1)(self._make_views)

    def part(self, name: str) -> Part:
        """What this rank holds of a stored layer."""
        return Part(name, self._width, self.columns, self.own_parts)

    def inputs(self, rows: int) -> Tensor:
        if not self._is_by_part:
            self.source.gather(rows)
        return self._inputs(rows)

    def mine(self, rows: int) -> Tensor:
        """Where this rank's results go."""
        return self._views(rows).mine

    def gather(self, rows: int) -> Tensor:
        """All the results, as [parts, rows, hidden size]."""
        views, peers = self._views(rows), self._peers
        if peers.size > 1 and self._is_by_part:
            self._kernels.call(partial(peers.gather_slabs, views.packed))
        elif peers.size > 1:
            self._kernels.call(partial(peers.gather_columns, views.packed.flatten(0, 1), self._shares))
        return views.results

    def room_for_pairs(self, builder: Builder) -> Tensor:
        """Make a buffer like `mine` for a product of experts, with a row for each of the inputs' pairs."""
        pairs = len(self.source.whole)
        return torch.unflatten(builder.buffer(len(self.columns), len(self._own) * pairs), 0, (-1, pairs))

    def _make_inputs(self, rows: int) -> Tensor:
        return in_parts((self.source.mine if self._is_by_part else self.source.whole)[:rows], len(self._own))

    def _make_views(self, rows: int) -> _Views:
        packed = torch.unflatten(self._results[: len(self._parts) * rows], 0, (-1, rows))
        mine = packed[self._own.start : self._own.stop, :, self.columns.start : self.columns.stop]
        return _Views(packed, mine, packed[..., : self._width])
