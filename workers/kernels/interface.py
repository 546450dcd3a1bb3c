"""The one interface that models are written over. Nothing above it asks which device it is on.

Every kernel gives a row the same bits whatever rows surround it. Kernels write into tensors that the
caller owns, and may be called only inside `Kernels.run`, which lets a back end record and replay them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal

import torch
from torch import Tensor

from tf_actor.workers.formats.quantised import Encoding, Matrix
from tf_actor.workers.formats.trellis import TrellisWeight
from tf_actor.workers.kernels.host import Host

STACKED_ROW_UNIT = 32
"""In a weight of several matrices, each one's outputs are padded to a multiple of this."""


@dataclass(frozen=True)
class Clamp:
    """A clamped gate is `g * sigmoid(alpha * g) * (u + offset)`, with `g` at most `limit`, and `u` within it."""

    alpha: float
    limit: float
    offset: float


Gating = Clamp | Literal["silu", "gelu"]
"""How a gate and its up value become one. GELU is in the tanh form."""


def clamp_of(gating: Gating) -> Clamp:
    """Kernels take zeros where there is no clamp."""
    return gating if isinstance(gating, Clamp) else Clamp(0, 0, 0)


@dataclass(frozen=True)
class Weight:
    """A matrix in its back end's own layout."""

    packed: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    gated: bool = False
    """Whether it holds two matrices, whose products `gating` makes one."""
    group: int = 0
    """If it is quantised, how many inputs share a scale."""
    scales: Tensor | None = None
    """A back end may keep them in `packed` instead."""
    zeros: Tensor | None = None
    """The same holds for zero points."""
    factors: Tensor | None = None
    """float32: what each output's sum is multiplied by."""
    order: Tensor | None = None
    """As in `Quantised`."""
    encoding: Encoding | None = None
    experts: int = 1
    parts: int = 1
    """For each part in turn, it holds a matrix of `outputs` rows for each expert."""
    gating: Gating = "silu"
    gelu: bool = False
    """Whether its product goes through GELU, in the tanh form."""


AnyWeight = Weight | TrellisWeight


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    width: int
    is_fp8: bool = False
    """Whether their keys and values are cached in E4M3, which saturates, and not in 16 bits."""


@dataclass(frozen=True)
class PagedCache:
    """The keys and values of one cache group."""

    pages: Tensor
    """They are in the back end's own layout."""
    table: Tensor
    """int32 [slots, pages of a sequence]."""
    scales: Tensor | None = None
    """FP8 needs these for the layer at hand. float32 [key heads, 2]: what a stored key and value are multiplied by."""


@dataclass(frozen=True)
class Sight:
    """What a query attends to. By default, every position up to its own."""

    window: int = 0
    """If this is set, it sees only the last so many of those. Pages before them may be gone."""
    sinks: Tensor | None = None
    """float32 [query heads]: a score that takes its share of the weight, and has no value."""
    length: int = 0
    """If this is set, it sees all of the slot's first so many positions, which `store_keys` has stored."""
    borrows: bool = False
    """Whether an earlier layer has stored the keys and values, so that the rows hold only queries."""

    @property
    def stores(self) -> bool:
        return not (self.length or self.borrows)


CAUSAL = Sight()


@dataclass(frozen=True)
class Routing:
    """The experts of each row. A *pair* is a row and one of its experts; pairs are laid out by expert."""

    places: Tensor
    """int32 [rows, chosen]: where each pair lies, the best expert's first."""
    weights: Tensor
    """float32 [rows, chosen]."""
    blocks: Tensor
    """int32 [blocks, 3]: first pair, count and expert of runs of pairs. Some may be empty."""
    block_rows: int
    """The longest of those runs."""
    sources: Tensor | None
    """int32 [pairs]: each pair's row."""

    @property
    def of_pairs(self) -> "Routing":
        """This serves a product whose inputs are by pair already."""
        return replace(self, sources=None)


@dataclass(frozen=True)
class Batch:
    """Where a task's rows belong. All tensors are int32."""

    slots: Tensor
    positions: Tensor
    blocks: Tensor
    """[blocks, 2]: first row and length of runs of consecutive positions of one slot. Some may be empty."""
    sampled_rows: Tensor
    """The rows that draw a token."""
    live: Tensor
    """One number: the rows from this one on only pad a round, and nobody reads their results."""
    reach: int | None = None
    """Every position is below this. A round has none, since its recording serves any positions."""
    riders: int = 0
    """So many rows, from the first, are a decode round's, each in a block of its own. A chunk's rows follow."""
    runs: Tensor | None = None
    """Recurrent layers have a line here for each slot's rows, in the columns of `hybrid.Run`. Some may be empty."""

    @property
    def rows(self) -> int:
        return self.slots.shape[0]

    @property
    def places(self) -> tuple[Tensor, Tensor]:
        return self.slots, self.positions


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
    MASKED = 7  # whether the slot's draws are limited by `allowed`
    COUNTED = (
        8  # `counts` covers so many tokens; a draw counts those after them itself, since some may be guesses
    )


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
    """int32 [sampled rows, vocabulary / 32, rounded up]: a bit for each token that may be drawn, lowest first."""


@dataclass(frozen=True)
class Draws:
    """One row per sampled row: the token drawn, then the likeliest tokens, best first."""

    tokens: Tensor
    logprobs: Tensor


class Kernels(ABC):
    host: Host
    extensions: dict[type, Any]
    """These are the kernels that only some families need. Each set is found under its abstract class."""
    device: torch.device
    arithmetic: str
    """Two devices that say the same here compute the same bits."""
    activation_dtype: torch.dtype
    block_rows: int
    """The longest run in `Batch.blocks`."""
    round_block_rows: int = 1
    """The same for a decode round, in which a stream has a row for each drafted token too."""
    most_replayed_ride_rows = 0
    """If a round's blocks can be as long as a chunk's, its recording also serves a ride of up to so many rows."""
    is_unified = False
    """Whether it is a GPU whose memory is the host's."""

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
    def pack_gated(self, gate: Matrix, up: Matrix, biases: tuple[Tensor, Tensor] | None = None) -> Weight:
        """Take over the two matrices of a gated product."""

    @abstractmethod
    def make_pages(self, pages: int, layers: int, heads: Heads) -> Tensor:
        """Room for `PagedCache.pages`."""

    def make_raw_pages(self, pages: int, page_bytes: int) -> Tensor:
        """Bytes, for a model that lays its pages out itself."""
        return torch.empty(pages, page_bytes, dtype=torch.uint8, device=self.device)

    @abstractmethod
    def page_bytes(self, layers: int, heads: Heads) -> int:
        """What `make_pages` takes for each page."""

    @abstractmethod
    def run(self, calls: Callable[[], None], replay_key: Hashable | None = None) -> None:
        """Run the kernels that `calls` names.

        Runs with the same key name the same kernels on the same tensors, so `calls` may be skipped.
        """

    def record(self, calls: Callable[[], None], replay_key: Hashable) -> None:
        """Get ready for `run` with this key. A back end that can do so without running the kernels does."""
        self.run(calls, replay_key)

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
    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        """Give each row a mean of zero and a variance of one, then scale and shift it."""

    @abstractmethod
    def norm_heads(self, x: Tensor, gains: Tensor, eps: float, out: Tensor | None = None) -> None:
        """`rms_norm` on each of the first heads of each row, by default in place. `gains` is [heads, width]."""

    @abstractmethod
    def norm_parts(
        self, parts: Tensor, gain: Tensor, eps: float, out: Tensor, *, add: bool = True, scale: float = 1.0
    ) -> None:
        """`add_parts` with an `rms_norm` of the sum, which may be written instead. Then `out` is scaled."""

    @abstractmethod
    def rescale(self, x: Tensor, factor: float, *, capped: bool = False) -> None:
        """Multiply `x` in place by `factor`. If it is `capped`, it becomes `factor * tanh(x / factor)`."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: AnyWeight, out: Tensor, *, add: bool = False, routing: Routing | None = None
    ) -> None:
        """Write `x @ weight.T + bias` to `out`, or add it. A gated or EXL3 product cannot be added.

        With `routing` the rows of `out` are pairs, and each takes its own expert's matrix.
        If `x` and `out` have a first axis of parts, each part is multiplied by its own matrix.
        """

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
        """End two products that were made apart as a gated weight would."""

    @abstractmethod
    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        """Sum [parts, rows, width] from the first part to the last, and add that to `out`."""

    @abstractmethod
    def route(
        self,
        scores: Tensor,
        chosen: int,
        batch: Batch,
        *,
        among_all: bool = False,
        factors: Tensor | None = None,
    ) -> Routing:
        """Choose each row's best experts, ties going to the lowest. A back end that pads gives its padding none.

        `scores` is float32 [rows, experts]. The weights are a softmax among the chosen, or among all.
        Each is then multiplied by its expert's entry in `factors`, which is float32.
        """

    @abstractmethod
    def combine(self, pairs: Tensor, routing: Routing, out: Tensor, *, add: bool = False) -> None:
        """For each part: sum each row's weighted pairs, the best expert's first, and write or add that to `out`."""

    @abstractmethod
    def store_keys(
        self, qkv: Tensor, heads: Heads, rotary: Tensor | None, cache: PagedCache, layer: int, batch: Batch
    ) -> None:
        """Rotate the rows' keys, and store them with their values."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        heads: Heads,
        rotary: Tensor | None,
        cache: PagedCache,
        layer: int,
        batch: Batch,
        out: Tensor,
        sight: Sight = CAUSAL,
    ) -> None:
        """`store_keys`, if `sight` stores, then attend to what the cache holds.

        `rotary` is float32 [positions, head width]: cosines, then sines. Without it nothing is rotated.
        `layer` counts within the group.
        """

    @abstractmethod
    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, out: Draws) -> None:
        """Draw a token for each sampled row, and append it to its slot's tokens."""


def strided(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix as the kernels of either back end take it: its start, and the distance between its rows."""
    return matrix, matrix.stride(0)


def parted(matrices: Tensor) -> tuple[Tensor, int, int]:
    """This is `strided` for [parts, rows, width], with the distance between parts first. A matrix is one part."""
    return matrices, matrices.stride(0) if count_parts(matrices) > 1 else 0, matrices.stride(-2)


def count_parts(matrices: Tensor) -> int:
    return len(matrices) if matrices.dim() == 3 else 1


def in_parts(matrix: Tensor, parts: int) -> Tensor:
    """A view of its columns as [parts, rows, width]."""
    return torch.unflatten(matrix, 1, (parts, -1)).transpose(0, 1)


def most_expert_blocks(pairs: int, experts: int, block_rows: int) -> int:
    """However the pairs fall: at most one block of each expert is short."""
    return min(pairs, experts + pairs // block_rows)
