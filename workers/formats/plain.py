"""The record of a weight format. This one is for matrices that are not quantised, and the others subclass it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tf_actor.protocol.families.formats import Format
from tf_actor.workers.checkpoint_files import FLOATS, TensorFiles
from tf_actor.workers.formats.quantised import Matrix
from tf_actor.workers.formats.trellis import Trellis
from tf_actor.workers.noise import Noise

AnyMatrix = Matrix | Trellis
"""Each of these is sliced by `[outputs]` and `cut_inputs`, and packed by `Kernels.pack` or `pack_trellises`."""


@dataclass(frozen=True)
class PlainFormat:
    declared: Format

    def holds(self, files: TensorFiles, layer: str) -> bool:
        """Whether this layer's tensors are in this format."""
        return f"{layer}.weight" in files

    def read(self, files: TensorFiles, layer: str, outputs: int, inputs: int) -> AnyMatrix:
        return files.read_checked(f"{layer}.weight", (outputs, inputs), FLOATS)

    def read_bias(self, files: TensorFiles, layer: str, outputs: int) -> Tensor:
        return files.read_checked(f"{layer}.bias", (outputs,), FLOATS)

    def random(self, noise: Noise, layer: str, outputs: int, inputs: int, spread: float) -> AnyMatrix:
        """Make up a matrix whose values have the standard deviation `spread`."""
        return noise.uniform(f"{layer}.weight", outputs, inputs, spread=spread)


def random_scales(
    noise: Noise, layer: str, shape: tuple[int, ...], mean: float, dtype: torch.dtype
) -> Tensor:
    return noise.uniform(f"{layer}.scale", *shape, spread=mean / 4, mean=mean, dtype=dtype)


def cut_inputs(matrix: AnyMatrix, inputs: range) -> AnyMatrix:
    return matrix[:, inputs.start : inputs.stop] if isinstance(matrix, Tensor) else matrix.cut_inputs(inputs)
