"""The kernels of models that mix recurrent layers with gated attention. They keep the rules of `interface`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from tf_actor.protocol.families.delta import DeltaHeads
from tf_actor.workers.kernels.extension import Extension
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache

UNIT_EPS = 1e-6
"""This goes under the root when a query or a key is brought to unit length."""


class Run(IntEnum):
    """Columns of `Batch.runs`. A run's *steps* are the slot's accepted guesses, and then its rows in the batch."""

    SLOT = 0
    POSITION = 1  # of the first step
    ROW = 2  # where the first step would lie, if the accepted guesses came before the rows
    ACCEPTED = 3  # so many steps are those guesses, which have no output
    CERTAIN = 4  # so many steps write the state, and the rest are new guesses
    STEPS = 5
    EARLIER_STEPS = 6  # those of all the runs before it


@dataclass(frozen=True)
class DeltaRule:
    """One layer's small weights, for this rank's heads. They are float32."""

    heads: DeltaHeads
    taps: Tensor
    """[taps, channels], with the oldest position first."""
    rates: Tensor
    """[value heads]. In a step, a matrix decays by `exp(-rate * softplus(time step + bias))`."""
    biases: Tensor
    guesses: Tensor
    """[slots, longest draft, inputs], like the activations: each slot's latest guessed rows."""


@dataclass(frozen=True)
class Rotation:
    """Rotary positions for the first columns of a head. Each pair of those follows one of a row's coordinates."""

    table: Tensor
    """float32 [positions, rotated width]: cosines, then sines."""
    axes: Tensor
    """int32 [pairs]."""
    coordinates: Tensor
    """int32 [rows, axes]."""


class HybridKernels(Extension, ABC):
    @abstractmethod
    def delta_rule(
        self, x: Tensor, rule: DeltaRule, cache: PagedCache, layer: int, batch: Batch, out: Tensor
    ) -> None:
        """Convolve the rows' inputs, and step each head's matrix through them, one position after another.

        `cache.pages` is float32 [pages, layers, state], which `Recurrent` says how to read and write.
        """

    @abstractmethod
    def gate_heads(self, x: Tensor, gates: Tensor, gain: Tensor | None = None, eps: float = 0.0) -> None:
        """Multiply `x` in place by the sigmoid of `gates`, which is [heads, rows, a head's width or 1].

        With `gain`, normalise each head first, and multiply by SiLU instead.
        """

    @abstractmethod
    def rotate_heads(
        self, x: Tensor, heads: Heads, gains: Tensor, eps: float, rotation: Rotation, out: Tensor
    ) -> None:
        """Write the `qkv` that attention takes. In `x`, each query head is followed by its gates.

        Queries and keys are normalised, by the two rows of `gains`, and rotated.
        """
