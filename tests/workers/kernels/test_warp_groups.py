"""Warps and warp groups take different paths, of which the other tests meet only one. These meet the other."""

import pytest
import torch

from tests.workers.conftest import TRITON, cpu_kernels
from tests.workers.kernels.harness import Sequences, activations, assert_close, assert_same_bits, linear
from tests.workers.kernels.test_attention import CACHE_ROUNDING, exact_attention
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.interface import Heads
from tf_actor.workers.noise import Noise
from tf_actor.workers.speed.sizes import Product
from tf_actor.workers.speed.survey import random_weight

pytestmark = pytest.mark.parametrize("configurations", [TRITON], indirect=True)


@pytest.fixture
def other(configurations):
    from tf_actor.workers.kernels.cuda.backend import CudaKernels, make_executor

    executor = make_executor(0, None)
    if executor.compiles and not executor.has_warp_groups:
        pytest.skip("this GPU has too little shared memory for the tiles of warp groups")
    executor.has_warp_groups = not executor.has_warp_groups
    return CudaKernels(executor)


@pytest.mark.parametrize("format", ["int8", "int4", "AWQ", "GPTQ8", "FP8", "MXFP4", "NVFP4", "EXL3"])
@pytest.mark.cases_without_gpu(8)
def test_a_packed_weight_gives_the_cpus_product(other, format):
    cpu, product, x = cpu_kernels(1), Product(format, 256, 128), activations(other, 3, 256)
    ours, theirs = (random_weight(each, Noise(torch.device("cpu")), product)[0] for each in (other, cpu))
    assert_close(other, linear(other, x, ours), linear(cpu, x.cpu().float(), theirs).double())


def test_attention_is_right_and_decodes_to_the_bits_of_prefill(other):
    sequences = Sequences(other, Heads(2, 1, 16), [322])
    whole = sequences.attend(other, sequences.whole())
    assert_close(other, whole, exact_attention(sequences, torch.bfloat16), CACHE_ROUNDING)
    tasks = [
        [Rows(0, 0, 62, False)],
        [Rows(0, 62, 257, False)],
        *([Rows(0, at, 1, False)] for at in range(319, 322)),
    ]
    assert_same_bits(sequences.attend(other, tasks), whole)
