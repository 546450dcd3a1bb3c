"""The kernels that only image encoders need."""

from abc import ABC, abstractmethod

from torch import Tensor

from tf_actor.workers.kernels.interface import Kernels


class VisionKernels(ABC):
    @staticmethod
    def of(kernels: Kernels) -> "VisionKernels":
        own: VisionKernels = kernels.extensions[VisionKernels]
        return own

    @abstractmethod
    def exact_gelu(self, x: Tensor) -> None:
        """Apply GELU in place, with the error function and not the tanh form."""
