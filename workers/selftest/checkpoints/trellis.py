"""Random EXL3 matrices, as a checkpoint stores them."""

import numpy as np
import torch
from torch import Tensor

MUL1 = 0x83DCD12D


def random_trellis(
    rng: np.random.RandomState, outputs: int, inputs: int, bits: int, size: float = 1.0
) -> dict[str, Tensor]:
    """Its stored tensors, by the ends of their names. A product has about `size` times its input's size."""

    def scales(count: int, mean: float) -> Tensor:
        return torch.from_numpy(rng.choice([-mean, mean], count) * rng.uniform(0.5, 1.5, count)).half()

    return {
        "trellis": torch.from_numpy(
            rng.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, 16 * bits), np.int16)
        ),
        "suh": scales(inputs, size / inputs**0.5),
        "svh": scales(outputs, 1),
        "mul1": torch.tensor(MUL1 - 2**32, dtype=torch.int32),
    }
