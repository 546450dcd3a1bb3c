"""Every Triton kernel compiles in bfloat16 for the GPUs that we serve, at the sizes of the recipes' models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.interpreter import needs_triton

pytestmark = [pytest.mark.timeout(900), needs_triton]

# The most that one block may opt in to.
SHARED_BYTES = {90: 227 * 1024, 120: 99 * 1024, 121: 99 * 1024}
DEEPSEEK = "DeepSeek-V4.1-Flash in EXL3"
DEEPSEEK_KERNELS = {
    *("turn", "shelve", "pool", "attend_latents", "score", "pick"),
    *("weigh", "collapse", "expand", "recall", "rotate", "multiply_trellis"),
}
KERNELS = {
    "look_up",
    "normalise",
    "multiply",
    "add_segments",
    "store_keys_and_values",
    "attend",
    "fold_segments",
    "sample",
}


def compile_models(target, *names):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.workers.kernels.gpu_targets", str(target), *names]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((90, "gpt-oss-120b"), id="one model for sm_90"),
        *(pytest.param((target,), id=f"sm_{target}", marks=pytest.mark.thorough) for target in SHARED_BYTES),
    ],
)
def compiled(request):
    target, *names = request.param
    models = compile_models(target, *names)
    assert len(models) == (len(names) or 5)
    return target, models


def variants(model, name):
    return [variant for variant in model["warm"] if variant["name"] == name]


def test_the_warm_up_compiles_all_that_serving_needs(compiled):
    for model in compiled[1].values():
        assert {variant["name"] for variant in model["warm"]} >= KERNELS - {"add_segments"}
        assert model["late"] == []


def test_shared_memory_fits_and_nothing_is_atomic(compiled):
    target, models = compiled
    for variant in (variant for model in models.values() for variant in model["warm"]):
        assert variant["cubin_bytes"] > 0 and not variant["atomics"]
        assert variant["shared_bytes"] <= SHARED_BYTES[target], variant


def test_decode_and_prefill_multiply_with_one_tensor_core_instruction(compiled):
    target, models = compiled
    expected = {
        90: "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16",
        **dict.fromkeys([120, 121], "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
    }
    for model in models.values():
        products = variants(model, "multiply")
        assert {variant["tile_rows"] for variant in products} == {64, 128}
        assert all(variant["dots"] == [expected[target]] for variant in products)


def test_kernels_that_sum_across_threads_have_one_variant_for_every_batch(compiled):
    for name, model in compiled[1].items():
        assert [len(variants(model, name)) for name in ("normalise", "sample")] == [1, 1]
        assert all(len(variants(model, kernel)) <= 1 for kernel in ("choose", "normalise_heads"))
        assert len(variants(model, "attend")) == 1 + (name == "gpt-oss-120b")  # which has two kinds of layer
        for attend in variants(model, "attend"):
            assert attend["dots"] and all(".bf16" in dot for dot in attend["dots"])


def test_deepseek_compiles_for_a_spark():
    model = compile_models(121, DEEPSEEK)[DEEPSEEK]
    assert {variant["name"] for variant in model["warm"]} >= DEEPSEEK_KERNELS
    assert model["late"] == []
    for variant in model["warm"]:
        assert variant["cubin_bytes"] > 0 and not variant["atomics"]
        assert variant["shared_bytes"] <= SHARED_BYTES[121], variant
