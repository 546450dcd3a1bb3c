"""A small batch still gives a large GPU enough programs."""

import pytest

from tests.support.interpreter import needs_triton
from tests.workers.kernels.harness import batch_of
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.kernels.interface import CAUSAL, Heads

pytestmark = needs_triton

PROCESSORS, CONTEXT = 132, 131_072
SIZES = [1, 16, 33, 64, 65, 128, 257, 512, 1025, 2048]


@pytest.mark.parametrize("rows", SIZES)
def test_a_deep_chunks_attention_fills_the_gpu_within_one_size_of_room(rows):
    from tf_actor.workers.kernels.cuda.attention_plan import BLOCK_ROWS, plan_attention

    kernels, heads = CpuKernels(1), Heads(32, 8, 128)
    kernels.block_rows = BLOCK_ROWS
    for start in 20_000, 128_000:
        batch = batch_of(kernels, [Rows(0, start, rows, False)])
        plan = plan_attention(heads, CAUSAL, batch, CONTEXT, 64, 2 * PROCESSORS)
        assert plan.band_blocks * plan.tiles * heads.keys * plan.shares >= PROCESSORS
        assert plan.band_blocks * plan.block_rows * plan.segments <= plan.room in (0, 64 * 256)


@pytest.mark.parametrize("rows", SIZES)
def test_the_narrowest_product_of_an_8b_model_leaves_few_processors_idle(rows):
    from tf_actor.workers.kernels.cuda.matmul import WARP_GROUP_TILINGS
    from tf_actor.workers.kernels.cuda.tiles import tiling_for

    tiling = tiling_for(rows, 6144, WARP_GROUP_TILINGS, 2 * PROCESSORS)
    assert -(-rows // tiling.rows) * 6144 // tiling.columns >= (96 if rows <= 64 else PROCESSORS)
