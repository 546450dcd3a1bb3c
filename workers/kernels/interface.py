"""The one interface that models are written over. Nothing above it asks which device it is on.

Every kernel gives a row the same bits whatever rows surround it. Kernels write into tensors that the
caller owns, and may be called only inside `Kernels.run`, which lets a back end record and replay them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from tf_actor.workers.kernels.host import Host
from tf_actor.workers.kernels.quantised import Matrix

SEGMENT_TOKENS = 256
"""Attention reads keys in segments of this many, at absolute positions, and folds them left to right."""

MAX_STOP_TOKENS = 64


@dataclass(frozen=True)
class Weight:
    """A matrix in its back end's own layout."""

    packed: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    gated: bool = False
    """Whether it holds two matrices, and its product is `silu(gate) * up`."""
    group: int = 0
    """If it is quantised, how many inputs share a scale."""
    scales: Tensor | None = None
    """Unless the back end keeps them in `packed`."""


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    width: int


@dataclass(frozen=True)
class PagedCache:
    """The keys and values of one cache group."""

    pages: Tensor
    """In the back end's own layout."""
    table: Tensor
    """int32 [slots, pages of a sequence]."""


@dataclass(frozen=True)
class Batch:
    """Where a task's rows belong. All tensors are int32."""

    slots: Tensor
    positions: Tensor
    blocks: Tensor
    """[blocks, 2]: first row and length of runs of consecutive positions of one slot. Some may be empty."""
    sampled_rows: Tensor
    """The rows that draw a token."""

    @property
    def rows(self) -> int:
        return self.slots.shape[0]


class Real(IntEnum):
    """Columns of `SamplerState.reals`."""

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    PRESENCE_PENALTY = 3
    FREQUENCY_PENALTY = 4
    REPETITION_PENALTY = 5


class Whole(IntEnum):
    """Columns of `SamplerState.wholes`."""

    SEED = 0
    TOP_K = 1
    TOP_LOGPROBS = 2
    ADJUSTED = 3  # whether the slot's rows of `bias` and `counts` are in use
    STOP_TOKENS = 4  # how many of the slot's `stop_tokens` are in use
    FIRST_STOP = 5  # the first position that may hold a stop token
    FIRST_DRAW = 6  # tokens at earlier positions are the prompt's: they are scored, not drawn
    MASKED = 7  # whether the slot's row of `allowed` is in use


@dataclass(frozen=True)
class SamplerState:
    """Each slot's request, on the device, so that a round can start before the last one is read."""

    tokens: Tensor
    """int32 [slots, context + 1], since the last position draws too."""
    reals: Tensor
    """float32 [slots, Real]."""
    wholes: Tensor
    """int64 [slots, Whole]."""
    bias: Tensor
    """float32 [slots, vocabulary]."""
    counts: Tensor
    """int32 [slots, vocabulary]: twice the times a token was generated, plus one if the prompt has it."""
    stop_tokens: Tensor
    """int32 [slots, MAX_STOP_TOKENS]."""
    allowed: Tensor
    """int32 [slots, vocabulary / 32, rounded up]: a bit for each token that may be drawn, lowest first."""


@dataclass(frozen=True)
class Draws:
    """One row per sampled row: the token drawn, then the likeliest tokens, best first."""

    tokens: Tensor
    logprobs: Tensor


class Kernels(ABC):
    host: Host
    device: torch.device
    activation_dtype: torch.dtype
    block_rows: int
    """The longest run in `Batch.blocks`."""
    round_block_rows: int = 1
    """The same for a decode round, in which a stream has a row for each drafted token too."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that the KV cache may take."""

    def round_rows(self, rows: int) -> int:
        """The size that a decode round is padded to, where recordings are too costly to have one for each."""
        return rows

    def warm_up_rounds(self, most: int) -> list[int]:
        """Sizes of round that, with `warm_up_chunks`, reach every kernel variant and the peak of memory."""
        return [1]

    def warm_up_chunks(self, most: int) -> list[int]:
        return []

    @abstractmethod
    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        """Take over an [outputs, inputs] matrix."""

    @abstractmethod
    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight:
        """Take over the two matrices of a SwiGLU."""

    @abstractmethod
    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        """Room for `PagedCache.pages`."""

    @abstractmethod
    def page_bytes(self, layers: int, heads: Heads) -> int:
        """What `make_pages` takes for each page."""

    @abstractmethod
    def run(self, calls: Callable[[], None], replay_key: Hashable | None = None) -> None:
        """Run the kernels that `calls` names.

        Runs with the same key name the same kernels on the same tensors, so `calls` may be skipped.
        """

    @abstractmethod
    def forget_replays(self) -> None:
        """The tensors that they name are about to be replaced."""

    @abstractmethod
    def call(self, function: Callable[[], None]) -> None:
        """Run torch code, such as a collective, in its place among the kernels."""

    @abstractmethod
    def embed(self, table: Weight, tokens: Tensor, batch: Batch, out: Tensor) -> None:
        """`out[row] = table[tokens[slot, position]]`. The table is not quantised."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: Tensor | None = None) -> None:
        """Normalise the rows of `x`, or those that `rows` picks."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight, out: Tensor, *, add: bool = False) -> None:
        """Write `x @ weight.T + bias` to `out`, or add it. A gated product cannot be added."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """Rotate, store the rows' keys and values, then attend causally to what the cache holds.

        `rotary` is float32 [positions, head width]: cosines, then sines. `layer` counts within the group.
        """

    @abstractmethod
    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        """Draw a token for each sampled row, and append it to its slot's state."""


def strided(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix as the kernels of either back end take it: its start, and the distance between its rows."""
    return matrix, matrix.stride(0)
