"""Turning a checkpoint's tensors into one rank's weights, and making the buffers between kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.sharding import split_columns
from tf_actor.protocol.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint
from tf_actor.workers.kernels.interface import Kernels, Weight
from tf_actor.workers.kernels.quantised import Matrix, to_int8
from tf_actor.workers.peers import Peers

_ROW_PADDING = 16  # rows a power of two apart would share cache sets
_ROTARY_BLOCK = 16384


class Part(NamedTuple):
    """Some of the outputs of a stored linear layer."""

    name: str
    outputs: int
    kept: range


class SharedBuffer:
    """Rows of which each rank computes some columns, and then needs all."""

    def __init__(self, whole: Tensor, shares: Sequence[range], kernels: Kernels, peers: Peers) -> None:
        self._shares, self._kernels, self._peers = shares, kernels, peers
        self.columns = shares[peers.rank]
        self.whole, self.mine = whole, whole[:, self.columns.start : self.columns.stop]

    def part(self, name: str) -> Part:
        """This rank's part of a layer that writes to the buffer."""
        return Part(name, self.whole.shape[1], self.columns)

    def gather(self, rows: int) -> Tensor:
        whole = self.whole[:rows]
        if self._peers.size > 1:
            self._kernels.call(partial(self._peers.gather_columns, whole, self._shares))
        return whole


@dataclass(frozen=True)
class Builder:
    kernels: Kernels
    checkpoint: Checkpoint
    load: Load
    peers: Peers

    def buffer(self, width: int) -> Tensor:
        shape = self.load.max_rows, width + _ROW_PADDING
        return torch.empty(shape, dtype=self.kernels.activation_dtype, device=self.kernels.device)[:, :width]

    def shared(self, whole: Tensor, shares: Sequence[range] | None = None) -> SharedBuffer:
        shares = shares or split_columns(whole.shape[1], self.peers.size)
        return SharedBuffer(whole, shares, self.kernels, self.peers)

    def gain(self, name: str) -> Tensor:
        stored = self.checkpoint.read(f"{name}.weight", self.load.spec.hidden_size)
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, part: Part, inputs: int) -> Tensor:
        """Only the rows kept are read from the disk."""
        return self.checkpoint.read(f"{part.name}.weight", part.outputs, inputs)[
            part.kept.start : part.kept.stop
        ]

    def linear(self, parts: Sequence[Part], inputs: int, *, biased: bool = False) -> Weight:
        """One matrix from parts of one or more stored ones."""
        matrices = [self.matrix(part, inputs) for part in parts]
        bias = torch.cat([self._bias(part) for part in parts]) if biased else None
        return self.kernels.pack(
            self._as_served(torch.cat(matrices) if len(matrices) > 1 else matrices[0]), bias
        )

    def gated(self, gate: Part, up: Part, inputs: int) -> Weight:
        return self.kernels.pack_gated(*(self._as_served(self.matrix(part, inputs)) for part in (gate, up)))

    def _as_served(self, matrix: Tensor) -> Matrix:
        return to_int8(matrix) if self.load.quantization else matrix

    def _bias(self, part: Part) -> Tensor:
        return self.checkpoint.read(f"{part.name}.bias", part.outputs)[part.kept.start : part.kept.stop]

    def embedding(self, name: str, columns: range) -> Weight:
        """These columns of every token's row."""
        spec = self.load.spec
        table = self.checkpoint.read(f"{name}.weight", spec.vocab_size, spec.hidden_size)
        return self.kernels.pack(table[:, columns.start : columns.stop])

    def rotary(self) -> Tensor:
        """Cosines and sines. The angles are rounded to float32, as they were in training."""
        width, context = self.load.spec.head_width, self.load.context
        frequencies = 1.0 / self.load.spec.rope_theta ** (torch.arange(0, width, 2).float() / width)
        table = torch.empty(context, width, device=self.kernels.device)
        for first in range(0, context, _ROTARY_BLOCK):
            positions = torch.arange(first, min(context, first + _ROTARY_BLOCK)).float()
            angles = torch.outer(positions, frequencies).double()
            table[first : first + len(positions)] = torch.cat([angles.cos(), angles.sin()], dim=1)
        return table
