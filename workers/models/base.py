"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from enum import Flag, auto

from torch import Tensor

from tf_actor.protocol.families.state import StateGroup
from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_worker import Open, Prepare, Rows
from tf_actor.workers.checkpoint import Naming
from tf_actor.workers.kernels.interface import Batch, Heads, Kernels, PagedCache
from tf_actor.workers.models.builder import Builder


class Halves(Flag):
    ATTENTION = auto()
    MLP = auto()


class HostInputs:
    """A model may read inputs on the host, besides its tokens. Most read none, so these methods do nothing."""

    layers: Collection[int] = ()
    """The runner calls `upload` before each of these runs."""
    nbytes = 0
    """No upload is larger."""

    def open(self, request: Open) -> None:
        """A slot has a new request."""

    def read_ahead(self, order: Prepare) -> list[Future[None]]:
        """Start reading the inputs of some of a prompt's rows in the background."""
        return []

    def upload(self, layer: int, groups: Sequence[Rows]) -> None:
        """Put these rows' inputs where the layer finds them."""

    def finish(self, rows: Rows, draws: Callable[[], Sequence[SampledToken]]) -> None:
        """These rows have passed the last layer. `draws` waits for the device."""

    def see_draws(self, slots: set[int]) -> None:
        """These slots' latest tokens can now be read without waiting."""


class Model(ABC):
    """A forward pass that can stop after either half of any layer. Its methods name kernels inside `Kernels.run`."""

    heads: Heads
    """These size pages of plain keys and values. A model with other pages overrides the two methods for them."""
    inputs = HostInputs()
    naming = Naming()
    embedding_scale = 1.0
    """`embed` multiplies the stored rows by this."""

    @abstractmethod
    def __init__(self, builder: Builder) -> None:
        """Read the weights, and make the buffers."""

    def page_bytes(self, kernels: Kernels, group: StateGroup) -> int:
        return kernels.page_bytes(len(group.layers), self.heads)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_pages(count, len(group.layers), self.heads)

    @abstractmethod
    def carried(self) -> Sequence[Tensor]:
        """All that one half of a layer hands to later ones, by row. This is what is parked between slices."""

    @abstractmethod
    def embed(self, tokens: Tensor, batch: Batch) -> None:
        """Start the batch's rows from each slot's tokens."""

    @abstractmethod
    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch, halves: Halves) -> None:
        """Take the batch's rows through one layer, or half of it. `caches` follows the spec's state groups."""

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """float32 [sampled rows, vocabulary], after the last layer."""

    # A drafter's head borrows these parts. Their results are in the model's own buffers.

    @abstractmethod
    def embedded(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Return the rows of the embedding, as they are stored."""

    @abstractmethod
    def project(self, normed: Tensor) -> Tensor:
        """Return the product with the output head."""
