"""Kernels that only some families need come in sets, which each back end lists in `Kernels.extensions`."""

from typing import Self

from tf_actor.workers.kernels.interface import Kernels


class Extension:
    @classmethod
    def of(cls, kernels: Kernels) -> Self:
        own: Self = kernels.extensions[cls]
        return own
