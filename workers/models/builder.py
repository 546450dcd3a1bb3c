"""Turning a checkpoint's tensors into one rank's weights, and making the buffers between kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import ROUNDED, rounded_head
from tf_actor.protocol.families.sharding import split_columns
from tf_actor.protocol.messages.to_worker import Load
from tf_actor.workers.checkpoint import Checkpoint, Naming
from tf_actor.workers.dummy import RandomWeights
from tf_actor.workers.formats.plain import AnyMatrix, cut_inputs
from tf_actor.workers.kernels.interface import Gating, Kernels, Weight
from tf_actor.workers.models.packing import Packer, can_join
from tf_actor.workers.models.products import Product, by_columns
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

    @cached_property
    def room_for_two(self) -> Tensor:
        """Room for two results like `mine`, which all layers share. It is made only if one needs it."""
        rows, width = self.mine.shape
        return self.mine.new_empty(rows, 2, width + ROW_PADDING)[..., :width].transpose(0, 1)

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
        """Unless its format must be unpacked first, only the rows kept are read from the disk."""
        return self.checkpoint.read_matrix(part.name, part.outputs, inputs)[part.rows]

    def linear(
        self, parts: Sequence[Part], inputs: int, *, biased: bool = False, exact: bool = False
    ) -> Product:
        """Put parts of one or more stored layers side by side. `exact` exempts them from `--quantization`."""
        matrices = [self.matrix(part, inputs) for part in parts]
        return self._packer(exact).side_by_side(matrices, self.biases(parts, biased))

    def head(self, part: Part) -> Product:
        spec, first = self.load.spec, part.kept.start
        is_padded = self.load.stored_vocabulary not in (None, spec.vocab_size)
        matrix = self._table(part.name)[part.rows] if is_padded else self.matrix(part, spec.hidden_size)
        pieces = rounded_head(
            self.load.quantization if isinstance(matrix, Tensor) else None, part.outputs, part.kept
        )
        products = [
            Packer(self.kernels, format).side_by_side([matrix[rows.start - first : rows.stop - first]], ())
            for rows, format in pieces
        ]
        return by_columns(products, [len(rows) for rows, _ in pieces])

    def weight(self, parts: Sequence[Part], inputs: int, *, biased: bool = False) -> Weight:
        """This is an exact `linear` that must be one `Weight`, for a caller that gives it an ending."""
        if not can_join(matrices := [self.matrix(part, inputs) for part in parts]):
            raise OperatorError(
                f"{parts[0].name} cannot be in EXL3, or in another format than those beside it."
            )
        return self._packer(exact=True).joined(matrices, self.biases(parts, biased))

    def stacked(
        self, matrices: Sequence[AnyMatrix], parts: int = 1, biases: Sequence[Tensor] = ()
    ) -> Product:
        """For each part in turn, there is a matrix for each expert."""
        return self._packer().stacked(matrices, parts, biases)

    def in_parts(
        self, matrices: Sequence[AnyMatrix], summed: Sequence[range], biases: Sequence[Tensor] = ()
    ) -> Product:
        """Cut each expert's matrix into the parts that are summed. A bias goes with the first part."""
        cut = [cut_inputs(matrix, inputs) for inputs in summed for matrix in matrices]
        own_biases = [
            bias if inputs.start == 0 else torch.zeros_like(bias) for inputs in summed for bias in biases
        ]
        return self.stacked(cut, len(summed), own_biases)

    def summed(self, parts: Sequence[Part], inputs: int, *, biased: bool = False) -> Product:
        """This is `in_parts` of a stored layer for each expert."""
        matrices = [self.matrix(part, inputs) for part in parts]
        return self.in_parts(matrices, parts[0].summed, self.biases(parts, biased))

    def gated(
        self,
        matrices: Sequence[AnyMatrix],
        out: SharedBuffer,
        biases: Sequence[Tensor] = (),
        gating: Gating = "silu",
    ) -> Product:
        """The product writes to `out`. Every expert's gate comes first, and then every expert's up matrix."""
        return self._packer().gated(matrices, biases, gating, lambda: out.room_for_two)

    def biases(self, parts: Sequence[Part], biased: bool) -> list[Tensor]:
        return [self.checkpoint.read_bias(part.name, part.outputs)[part.rows] for part in parts if biased]

    def _packer(self, exact: bool = False) -> Packer:
        return Packer(self.kernels, ROUNDED[None if exact else self.load.quantization])

    def end_layers(self, embedding: str, head: str) -> tuple[str, str]:
        """The stored layers that serve as the embedding and as the output head, which may be one."""
        is_tied = self.load.spec.tied_embeddings
        return self.checkpoint.tied_layers(embedding, head) if is_tied else (embedding, head)

    def embedding(self, name: str, columns: range) -> Weight:
        """Keep these columns of every token's row."""
        return self.kernels.pack(self._table(name)[:, columns.start : columns.stop])

    def _table(self, name: str) -> Tensor:
        """Return a row for each token."""
        tokens, width = self.load.spec.vocab_size, self.load.spec.hidden_size
        stored = self.load.stored_vocabulary or tokens
        table = self.checkpoint.read_embedding(name, stored, width)
        return table if stored == tokens else functional.pad(table, (0, 0, 0, tokens - stored))
