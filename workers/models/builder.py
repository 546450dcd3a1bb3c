"""Turning a checkpoint's tensors into one rank's weights, and making the buffers between kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.sharding import split_columns
from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint, Naming
from tf_actor.workers.dummy import RandomWeights
from tf_actor.workers.formats.int8 import to_int8
from tf_actor.workers.formats.plain import AnyMatrix, cut_inputs
from tf_actor.workers.formats.quantised import Matrix, join_outputs, pad_rows
from tf_actor.workers.formats.trellis import Trellis, pack_trellises
from tf_actor.workers.kernels.interface import STACKED_ROW_UNIT, AnyWeight, Kernels, Weight
from tf_actor.workers.peers import Peers

ROW_PADDING = 16  # rows a power of two apart would share cache sets


class Part(NamedTuple):
    """Some of the outputs of a stored linear layer."""

    name: str
    outputs: int
    kept: range
    summed: tuple[range, ...] = ()
    """If its inputs are summed in parts, those that are kept."""

    @property
    def rows(self) -> slice:
        return slice(self.kept.start, self.kept.stop)


def whole(name: str, outputs: int) -> Part:
    """Every rank computes such a layer in full."""
    return Part(name, outputs, range(outputs))


class SharedBuffer:
    """Rows of which each rank computes some columns, and then needs all."""

    def __init__(self, whole: Tensor, shares: Sequence[range], kernels: Kernels, peers: Peers) -> None:
        self.shares, self._kernels, self._peers = list(shares), kernels, peers
        self.columns = shares[peers.rank]
        self.whole, self.mine = whole, whole[:, self.columns.start : self.columns.stop]

    def part(self, name: str) -> Part:
        """This rank's part of a layer that writes to the buffer."""
        return Part(name, self.whole.shape[1], self.columns)

    def gather(self, rows: int) -> Tensor:
        whole = self.whole[:rows]
        if self._peers.size > 1:
            self._kernels.call(partial(self._peers.gather_columns, whole, self.shares))
        return whole


def open_weights(
    load: Load, kernels: Kernels, naming: Naming, on_progress: Callable[[int, int], None] | None
) -> Checkpoint | RandomWeights:
    if load.load_format == "dummy":
        return RandomWeights(load.spec, kernels.device, on_progress)
    # A shard with tables that stay on the disk may be too large to map.
    is_streamed = kernels.is_unified or load.spec.reads_inputs
    return Checkpoint(Path(load.folder), load.spec.formats, naming, on_progress, is_streamed)


@dataclass(frozen=True)
class Builder:
    kernels: Kernels
    checkpoint: Checkpoint | RandomWeights
    load: Load
    peers: Peers

    def buffer(self, width: int, rows: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        shape = rows or self.load.max_rows, width + ROW_PADDING
        dtype = dtype or self.kernels.activation_dtype
        return torch.empty(shape, dtype=dtype, device=self.kernels.device)[:, :width]

    def shared(self, whole: Tensor, shares: Sequence[range] | None = None) -> SharedBuffer:
        shares = shares or split_columns(whole.shape[1], self.peers.size, self.load.spec.column_unit)
        return SharedBuffer(whole, shares, self.kernels, self.peers)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def gain(self, name: str) -> Tensor:
        return self.floats(f"{name}.weight", self.load.spec.hidden_size)

    def matrix(self, part: Part, inputs: int) -> AnyMatrix:
        """Only the rows kept are read from the disk."""
        return self.checkpoint.read_matrix(part.name, part.outputs, inputs)[part.rows]

    def linear(
        self, parts: Sequence[Part], inputs: int, *, biased: bool = False, exact: bool = False
    ) -> AnyWeight:
        """Make one matrix from parts of one or more stored ones. `exact` exempts it from `--quantization`."""
        stored = [self.matrix(part, inputs) for part in parts]
        if len(stored) == 1 and not biased and (trellises := _trellises(stored)):
            return pack_trellises(trellises, self.kernels.device)
        matrices = _alike(stored, parts[0].name)
        matrix = join_outputs(matrices) if len(matrices) > 1 else matrices[0]
        bias = torch.cat([self._bias(part) for part in parts]) if biased else None
        return self.kernels.pack(matrix if exact else self._as_served(matrix), bias)

    def gated(self, gate: Part, up: Part, inputs: int) -> Weight:
        gates, ups = _alike([self.matrix(part, inputs) for part in (gate, up)], gate.name)
        return self.kernels.pack_gated(self._as_served(gates), self._as_served(ups))

    def stacked(
        self, stored: Sequence[AnyMatrix], parts: int = 1, biases: Sequence[Tensor] = ()
    ) -> AnyWeight:
        """For each part in turn, `stored` has a matrix for each expert."""
        if not biases and (trellises := _trellises(stored)):
            return pack_trellises(trellises, self.kernels.device)
        matrices = _alike(stored, "an expert")
        weight = self.kernels.pack(self._stacked(matrices), _stack([*biases]) if biases else None)
        return replace(weight, outputs=matrices[0].shape[0], experts=len(matrices) // parts, parts=parts)

    def in_parts(
        self, matrices: Sequence[AnyMatrix], summed: Sequence[range], biases: Sequence[Tensor] = ()
    ) -> AnyWeight:
        """Cut each expert's matrix into the parts that are summed. A bias goes with the first part."""
        cut = [cut_inputs(matrix, inputs) for inputs in summed for matrix in matrices]
        own_biases = [
            bias if inputs.start == 0 else torch.zeros_like(bias) for inputs in summed for bias in biases
        ]
        return self.stacked(cut, len(summed), own_biases)

    def summed(self, parts: Sequence[Part], inputs: int, *, biased: bool = False) -> AnyWeight:
        """This is `in_parts` of a stored layer for each expert."""
        biases = [self._bias(part) for part in parts] if biased else []
        return self.in_parts([self.matrix(part, inputs) for part in parts], parts[0].summed, biases)

    def gated_experts(
        self,
        gates: Sequence[AnyMatrix],
        ups: Sequence[AnyMatrix],
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Weight:
        gates, ups = _alike(gates, "an expert"), _alike(ups, "an expert")
        stacked_biases = (_stack([*biases[0]]), _stack([*biases[1]])) if biases else None
        weight = self.kernels.pack_gated(self._stacked(gates), self._stacked(ups), stacked_biases)
        return replace(weight, outputs=gates[0].shape[0], experts=len(gates))

    def _stacked(self, matrices: Sequence[Matrix]) -> Matrix:
        return self._as_served(join_outputs(matrices, _stack))

    def _as_served(self, matrix: Matrix) -> Matrix:
        return to_int8(matrix) if self.load.quantization and isinstance(matrix, Tensor) else matrix

    def _bias(self, part: Part) -> Tensor:
        return self.checkpoint.read(f"{part.name}.bias", part.outputs)[part.rows]

    def end_layers(self, embedding: str, head: str) -> tuple[str, str]:
        """The stored layers that serve as the embedding and as the output head, which may be one."""
        is_tied = self.load.spec.tied_embeddings
        return self.checkpoint.tied_layers(embedding, head) if is_tied else (embedding, head)

    def embedding(self, name: str, columns: range) -> Weight:
        """Keep these columns of every token's row."""
        spec = self.load.spec
        table = self.checkpoint.read(f"{name}.weight", spec.vocab_size, spec.hidden_size)
        return self.kernels.pack(table[:, columns.start : columns.stop])


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([pad_rows(tensor, STACKED_ROW_UNIT) for tensor in tensors])


def _trellises(matrices: Sequence[AnyMatrix]) -> list[Trellis]:
    """Return them if all are in EXL3, where each stays a matrix of its own."""
    trellises = [matrix for matrix in matrices if isinstance(matrix, Trellis)]
    return trellises if len(trellises) == len(matrices) else []


def _alike(matrices: Sequence[AnyMatrix], name: str) -> Sequence[Matrix]:
    """Check that they can be joined into one."""
    joinable = [matrix for matrix in matrices if not isinstance(matrix, Trellis)]
    kinds = {None if isinstance(matrix, Tensor) else matrix.encoding for matrix in joinable}
    if len(kinds) > 1 or len(joinable) < len(matrices):
        raise OperatorError(
            f"Of {name} and the matrices beside it, only some are quantised, which is not supported."
        )
    return joinable
