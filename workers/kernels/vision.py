"""The kernels that only image encoders need."""

from abc import ABC, abstractmethod

from torch import Tensor

from tf_actor.workers.kernels.extension import Extension


class VisionKernels(Extension, ABC):
    @abstractmethod
    def exact_gelu(self, x: Tensor) -> None:
        """Apply GELU in place, with the error function and not the tanh form."""
