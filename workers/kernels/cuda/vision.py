"""`VisionKernels` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from tf_actor.workers.kernels.cuda.dispatch import COLUMN_STEP, Dispatcher
from tf_actor.workers.kernels.cuda.tiles import cdiv
from tf_actor.workers.kernels.interface import strided
from tf_actor.workers.kernels.vision import VisionKernels


@triton.jit
def exact_gelu(x: tl.tensor, x_stride: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> None:
    """The grid is (rows, steps of columns)."""
    column = tl.program_id(1) * STEP + tl.arange(0, STEP)
    places = x + tl.program_id(0).to(tl.int64) * x_stride + column
    values = tl.load(places, mask=column < WIDTH, other=0.0).to(tl.float32)
    result = 0.5 * values * (1 + tl.erf(values * 0.5**0.5))
    tl.store(places, result.to(x.dtype.element_ty), mask=column < WIDTH)


class CudaVisionKernels(VisionKernels):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._launch = dispatcher.launch

    def exact_gelu(self, x: Tensor) -> None:
        rows, width = x.shape
        self._launch(exact_gelu, (rows, cdiv(width, COLUMN_STEP)), *strided(x), width, COLUMN_STEP)
