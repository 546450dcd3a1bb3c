"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from tf_actor.protocol.families.state import StateGroup
from tf_actor.workers.checkpoint import Naming
from tf_actor.workers.kernels.interface import Batch, Heads, Kernels, PagedCache
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.inputs import HostInputs


class Model(ABC):
    """A forward pass that can stop after any layer. Its methods name kernels inside `Kernels.run`."""

    heads: Heads
    """These size pages of plain keys and values. A model with other pages overrides the two methods for them."""
    inputs = HostInputs()
    naming = Naming()

    @abstractmethod
    def __init__(self, builder: Builder) -> None:
        """Read the weights, and make the buffers."""

    def page_bytes(self, kernels: Kernels, group: StateGroup) -> int:
        return kernels.page_bytes(len(group.layers), self.heads)

    def make_pages(self, kernels: Kernels, group: StateGroup, count: int) -> Tensor:
        return kernels.make_pages(count, len(group.layers), self.heads)

    @abstractmethod
    def carried(self) -> Sequence[Tensor]:
        """All that one layer hands to later ones, by row. This is what is parked between slices."""

    @abstractmethod
    def embed(self, tokens: Tensor, batch: Batch) -> None:
        """Start the batch's rows from each slot's tokens."""

    @abstractmethod
    def run_layer(self, index: int, caches: Sequence[PagedCache], batch: Batch) -> None:
        """Take the batch's rows through one layer. `caches` follows the spec's state groups."""

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """float32 [sampled rows, vocabulary], after the last layer."""
