"""A direct launch must never reuse a variant that Triton compiled for other arguments."""

from itertools import combinations

import torch

from tests.support.interpreter import needs_triton

pytestmark = needs_triton


def test_the_key_tells_apart_all_arguments_that_triton_does(monkeypatch):
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

    from tf_actor.workers.kernels.cuda.launching import variant_of
    from tf_actor.workers.kernels.cuda.matmul import look_up

    monkeypatch.setenv("TRITON_INTERPRET", "1")  # what Triton imports on first use asserts this
    numbers = [
        sign * (size + off) for size in (0, 16, 2**31, 2**32) for off in (-1, 0, 1) for sign in (1, -1)
    ]
    tensors = [
        torch.zeros(32, dtype=dtype)[at:] for dtype in (torch.int32, torch.float32) for at in (0, 1, 4)
    ]

    def ours(value):
        return variant_of(look_up, (value,), {})[0]

    def tritons(value):
        return native_specialize_impl(CUDABackend, value, False, True, True)

    for first, second in combinations([*numbers, *tensors, None, 1.0, True], 2):
        assert ours(first) != ours(second) or tritons(first) == tritons(second), (first, second)
    assert ours(17) == ours(35) and ours(tensors[0]) == ours(tensors[2])
