"""A small batch still gives a large GPU enough programs."""

import math

import pytest
import torch

from tests.compiled.targets import GPUS
from tests.support.interpreter import needs_triton
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Heads, PagedCache

pytestmark = needs_triton

PROCESSORS, CONTEXT = 132, 131_072
SIZES = [1, 16, 33, 64, 65, 128, 257, 512, 1024, 2048]


def launches_of_attention(groups, riders=0):
    """Each kernel's name, with its programs."""
    from tests.compiled.absent_gpu import AbsentGpu
    from tf_actor.workers.kernels.cuda.backend import CudaKernels

    executor, launches, heads = AbsentGpu(GPUS["H100"]), [], Heads(32, 8, 128)
    executor.launch = lambda kernel, grid, *_, **__: launches.append((kernel.fn.__name__, math.prod(grid)))
    kernels = CudaKernels(executor)
    batch = BatchBuffers(kernels, 4096).describe(groups, False, riders)
    cache = PagedCache(kernels.make_pages(1, 1, heads), torch.empty(1, pages_for(CONTEXT)))
    rows = torch.empty(batch.rows, 1)
    kernels.attention(rows, heads, rows, cache, 0, batch, rows)
    return launches


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("start", [20_000, 128_000])
def test_a_deep_chunks_attention_fills_the_gpu(rows, start):
    name, programs = launches_of_attention([Rows(0, start, rows, False)])[1]
    assert name == "attend" and programs >= 0.9 * PROCESSORS


def test_a_deep_rider_is_shared_out_beside_a_chunk_that_is_not():
    launches = launches_of_attention([Rows(0, 128_000, 1, True), Rows(1, 0, 2048, False)], riders=1)
    assert [name for name, _ in launches[1:]] == ["attend_decoding", "fold_segments", "attend"]
    assert launches[1][1] >= 2 * PROCESSORS


@pytest.mark.parametrize("rows", SIZES)
def test_the_narrowest_product_of_an_8b_model_leaves_few_processors_idle(rows):
    from tf_actor.workers.kernels.cuda.matmul import WARP_GROUP_TILINGS
    from tf_actor.workers.kernels.cuda.tiles import tiling_for

    tiling = tiling_for(rows, 6144, WARP_GROUP_TILINGS, PROCESSORS)
    programs = -(-rows // tiling.rows) * 6144 // tiling.columns
    assert programs >= 0.7 * -(-programs // PROCESSORS) * PROCESSORS
