"""What a drafter needs of the networks that guess for it. `protocol/families/drafting.py` explains the terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tf_actor.protocol.families.drafting import TRAIL_ROWS, Drafting
from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.kernels.interface import Batch, Kernels, PagedCache
from tf_actor.workers.models.base import Halves, HostInputs, Model
from tf_actor.workers.models.builder import Builder, whole


class Trail:
    """What the target's tapped layers gave for each slot's latest positions. Its methods name kernels."""

    def __init__(self, kernels: Kernels, drafting: Drafting, slots: int) -> None:
        shape = (slots + 1) * TRAIL_ROWS, len(drafting.taps), drafting.tap_width
        self._kernels, self._spare = kernels, slots * TRAIL_ROWS
        self._rows = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)

    def keep(self, tap: int, values: Tensor, batch: Batch, rows: Tensor | None = None) -> None:
        """`values` has one for each of the batch's rows, or for those that `rows` picks."""

        def scatter() -> None:
            places = _places(batch.slots, batch.positions)
            if batch.rows > TRAIL_ROWS:  # A GPU would write the rows that share a place in no order.
                is_old = batch.slots[:-TRAIL_ROWS] == batch.slots[TRAIL_ROWS:]
                places[:-TRAIL_ROWS].masked_fill_(is_old, self._spare)
            self._rows[:, tap].index_copy_(
                0, places if rows is None else places.index_select(0, rows), values
            )

        self._kernels.call(scatter)

    def recall(self, batch: Batch, out: Tensor) -> None:
        """Give each row what all the taps gave for the position before it."""

        def gather() -> None:
            out.copy_(self._rows.flatten(1).index_select(0, _places(batch.slots, batch.positions - 1)))

        self._kernels.call(gather)


def _places(slots: Tensor, positions: Tensor) -> Tensor:
    return (slots * TRAIL_ROWS + positions % TRAIL_ROWS).long()


class Stepper(Protocol):
    """A network that guesses one token a pass: any `Model`, or a head that has these methods of one.

    `embed` and `logits` get the rows at the target's slots and positions, and `run_layer` at the seats'.
    """

    inputs: HostInputs

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor: ...

    def embed(self, tokens: Tensor, batch: Batch) -> None: ...

    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None: ...

    def logits(self, batch: Batch) -> Tensor: ...


class Head(ABC):
    """A network that reads the target's layers, and borrows its embedding and its output head."""

    def __init__(self, builder: Builder, target: Model, trail: Trail) -> None:
        """The builder's spec describes the head's own layers."""
        self._kernels, self._target, self._trail = builder.kernels, target, trail
        self._eps = builder.load.spec.norm_eps

    def tapped(self, rows: int) -> Tensor:
        """Return what the trail keeps of the target's rows, which have just passed a tapped layer."""
        return self._target.carried()[0][:rows]

    @abstractmethod
    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        """As in `Model`."""


class SteppingHead(Head):
    """It is a `Stepper`. It adds its own output to the trail, from which its next step goes on."""

    inputs = HostInputs()

    @abstractmethod
    def embed(self, tokens: Tensor, batch: Batch) -> None: ...

    @abstractmethod
    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None: ...

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Blocks:
    """These are three views of the rows of some blocks."""

    seated: Batch
    """This has their seats and their positions there."""
    at_ends: Batch
    """This puts each row at its block's last position, from where attention sees the whole block."""
    within: Batch
    """This has their seats and their places in their blocks."""


class Markov:
    """Adds to a guess's logits what the token before it suggests. The rows of a block cannot see that token."""

    def __init__(self, builder: Builder, table: str, matrix: Tensor | str, rank: int) -> None:
        """`matrix` is the second factor, or its name."""
        kernels, vocabulary, seats = builder.kernels, builder.load.spec.vocab_size, builder.load.slots
        self._kernels = kernels
        self._table = kernels.pack(builder.checkpoint.read_embedding(table, vocabulary, rank))
        second = builder.matrix(whole(matrix, vocabulary), rank) if isinstance(matrix, str) else matrix
        self._product = builder.stacked([second])
        self._low, self._biases = builder.buffer(rank), builder.buffer(vocabulary, seats, torch.float32)

    def __call__(self, tokens: Tensor, batch: Batch, logits: Tensor) -> None:
        low, biases = self._low[: batch.rows], self._biases[: batch.rows]

        def add() -> None:
            logits.add_(biases)

        self._kernels.embed(self._table, tokens, batch, low)
        self._product(low, biases)
        self._kernels.call(add)


class BlockHead(Head):
    """It guesses a whole draft in one pass. Its keys and values for earlier positions come straight from the trail."""

    markov: Markov | None = None

    @abstractmethod
    def absorb(self, batch: Batch, caches: Sequence[PagedCache], seated: Batch) -> None:
        """Store keys and values for what the trail holds before each of the batch's rows, at `seated`."""

    @abstractmethod
    def run_blocks(self, tokens: Tensor, caches: Sequence[PagedCache], blocks: Blocks) -> None:
        """`tokens` has a block for each seat."""

    @abstractmethod
    def logits(self, rows: Tensor, count: int) -> Tensor:
        """This follows `run_blocks`, whose `count` rows `rows` picks from."""
