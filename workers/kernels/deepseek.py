"""The kernels that only DeepSeek's models use. They keep the rules of `interface`.

Matrices have the activations' precision unless they are said to be float32. `residuals` is [rows, RESIDUALS * width],
and a `mix` is float32 [rows, MIX_COLUMNS].
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from tf_actor.protocol.families.deepseek.shape import RESIDUALS
from tf_actor.workers.kernels.extension import Extension
from tf_actor.workers.kernels.interface import Batch, Routing, strided

MIX_TERMS = 2 * RESIDUALS
"""Each residual's share of a mix's projection is multiplied apart, by a matrix that is the sum of two."""


class Rounding(IntEnum):
    """V4.1 was trained with its cache in these formats. We store the rounded values, which bfloat16 holds."""

    NONE = 0
    FP8 = 1
    """E4M3, with a power of two for every 32 values."""
    MXFP4 = 2
    """E2M1, likewise."""
    NVFP4 = 3
    """E2M1, with an E4M3 scale for every 16 values."""


@dataclass(frozen=True)
class Shelf:
    """One `Record` of every page. A group's row lies in the page of its last token, which writes it."""

    rows: Tensor
    """[pages, rows of a page, width]."""
    table: Tensor
    ratio: int = 1

    @property
    def width(self) -> int:
        return self.rows.shape[2]

    @property
    def pages(self) -> tuple[Tensor, int, Tensor, int]:
        return *strided(self.rows), *strided(self.table)


@dataclass(frozen=True)
class Weighing:
    """How a mix is worked out from a projection of the residuals."""

    products: Tensor
    """float32 [rows, MIX_TERMS * MIX_COLUMNS]: the terms of the projection, before the residuals' norm."""
    scales: Tensor
    """float32 [MIX_COLUMNS]."""
    biases: Tensor
    rounds: int
    eps: float
    mix: Tensor
    """Where it goes."""


@dataclass(frozen=True)
class Picks:
    """For each row, ascending indexes of entries, or of blocks of them. A row that sees fewer has that many."""

    indexes: Tensor
    """int32 [rows, most]."""
    block: int = 1

    @property
    def most(self) -> int:
        return self.indexes.shape[1]

    def __getitem__(self, rows: slice) -> "Picks":
        return Picks(self.indexes[rows], self.block)


@dataclass(frozen=True)
class Steering:
    """A row's experts are weighted by the root of the softplus of their scores, to a sum of `scale`."""

    chosen: int
    scale: float
    bias: Tensor | None = None
    """float32 [experts], which counts for the choice alone."""
    by_token: Tensor | None = None
    """Or int32 [vocabulary, chosen], which is the choice."""
    has_shared: bool = False
    """Whether one more expert follows those that are scored. Every row takes it last, with a weight of one."""


class DeepSeekKernels(Extension, ABC):
    @abstractmethod
    def route(self, scores: Tensor, steering: Steering, tokens: Tensor, batch: Batch) -> Routing:
        """This keeps the rules of `Kernels.route`."""

    @abstractmethod
    def enter(
        self,
        residuals: Tensor,
        weighing: Weighing | None,
        mix: Tensor,
        gain: Tensor,
        eps: float,
        out: Tensor,
        rows: Tensor | None = None,
    ) -> None:
        """A block's input: the residuals of all rows, or of those that `rows` picks, collapsed by `mix` and normalised.

        The mix of `weighing` is worked out first, and may be that one.
        """

    @abstractmethod
    def expand(self, update: Tensor, mix: Tensor, residuals: Tensor) -> None:
        """Mix the residuals with each other, and add a block's output to each. That is the sum of `update`'s parts."""

    @abstractmethod
    def recall(self, keys_and_value: Tensor, weights: Tensor, eps: float, residuals: Tensor) -> None:
        """Add Engram's value to each residual, as far as the residual matches its key. `weights` is float32."""

    @abstractmethod
    def turn(self, x: Tensor, width: int, rotary: Tensor, batch: Batch, rounding: Rounding) -> None:
        """In place, for each head: rotate neighbouring pairs at its end, and round it."""

    @abstractmethod
    def store(
        self,
        x: Tensor,
        shelf: Shelf,
        batch: Batch,
        rotary: Tensor | None = None,
        rounding: Rounding = Rounding.NONE,
    ) -> None:
        """Store the rows that end a group, which may spoil `x`.

        With `rotary` they are turned first, by the angle of their group's first position.
        """

    @abstractmethod
    def pool(self, pending: Shelf, bias: Tensor | None, ratio: int, batch: Batch, out: Tensor) -> None:
        """For a row that ends a group: each column's mean over the group, by a softmax of gates. Otherwise zero.

        A pending row is float32: values, then gates, to which `bias` [ratio, gates] is added. If it has twice
        the values that `out` has, their first half counts for the next group, and the second for its own.
        """

    @abstractmethod
    def score(
        self, queries: Tensor, weights: Tensor, keys: Shelf, among: Picks | None, batch: Batch, out: Tensor
    ) -> None:
        """For each entry that a row sees, or those `among` them: the weighted sum of its heads' positive products.

        `weights` and `out` are float32.
        """

    @abstractmethod
    def pick(
        self, scores: Tensor, ratio: int, among: Picks | None, batch: Batch, out: Picks, newest: bool
    ) -> None:
        """The best of what `score` wrote, ties going to the earliest. A block is as good as its best entry.

        With `newest`, the last block is always one of them.
        """

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        rotary: Tensor,
        sinks: Tensor,
        recent: Shelf,
        window: int,
        entries: Shelf | None,
        picks: Picks | None,
        batch: Batch,
    ) -> None:
        """In place: turn the queries, attend to the window and to the picked entries or all, and turn the results back.

        A key is its own value, so the values were turned too. Turning back leaves only their distance from the query.
        """
