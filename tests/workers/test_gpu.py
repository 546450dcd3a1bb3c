"""What only a real GPU can show."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.driver import Driver
from tests.support.interpreter import needs_triton
from tests.support.server import running_server
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Round, Rows, Slice
from tf_actor.workers.noise import Noise
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama
from tf_actor.workers.speed.sizes import Product
from tf_actor.workers.speed.survey import random_weight

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GIB = 1 << 30


@needs_gpu
def test_cuda_tasks_never_wait_for_the_device(tmp_path):
    from tf_actor.workers.kernels.cuda.backend import CudaKernels
    from tf_actor.workers.kernels.cuda.executors import Gpu

    driver = Driver(CudaKernels(Gpu(0, 0.9)), write_tiny_llama(tmp_path))
    driver.open(0, list(range(100)))
    expected = driver.prefill(0, 100)
    chunk = [Rows(0, 0, 100, True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.open(1, [1, 2, 3], Sampling(frequency_penalty=1, stop_tokens=(2,)))
        tasks = Slice(0, 0, 2, chunk), Slice(1, 2, 4, chunk), Round(2, [Rows(0, 100, 1, True)])
        launched = [driver.runner.launch(task) for task in tasks]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launched[1].result().tokens == ((expected,),)


@needs_gpu
@pytest.mark.parametrize("format", ["bf16", "int8", "int4", "FP8", "MXFP4", "NVFP4", "EXL3"])
def test_cuda_products_that_fill_the_gpu_give_the_same_bits_every_time(format):
    """A race within a kernel shows only when programs compete for the tensor cores, which small tests never do."""
    from tf_actor.workers.kernels.cuda.backend import CudaKernels
    from tf_actor.workers.kernels.cuda.executors import Gpu

    kernels = CudaKernels(Gpu(0, 0.9))
    noise = Noise(kernels.device)
    weight, _ = random_weight(kernels, noise, Product(format, 8704, 10_240))
    x = noise.uniform("x", 2048, 8704, spread=1, dtype=kernels.activation_dtype)

    def product(rows):
        out = x.new_empty(rows, 10_240)
        kernels.run(lambda: kernels.linear(x[:rows], weight, out))
        return out

    expected = product(len(x))
    assert [rows for rows in (16, 64, 320, 2048) * 50 if not product(rows).equal(expected[:rows])] == []


@needs_gpu
def test_cuda_memory_that_runs_out_names_what_to_lower(tiny_model):
    flags = "--device", "cuda", "--gpu-memory-utilization", 0.0001
    with running_server(tiny_model, *flags, ready=False) as server:
        server.wait_for_log("--gpu-memory-utilization")
        assert server.wait_until_gone() == 1


@needs_triton
@pytest.mark.parametrize(("unified", "expected"), [(False, 52 * GIB), (True, 86 * GIB)])
def test_the_cache_leaves_the_unused_share_of_memory_free(monkeypatch, unified, expected):
    from tf_actor.workers.kernels.cuda import executors

    properties = SimpleNamespace(name="GPU", major=12, multi_processor_count=48, is_integrated=unified)
    answers = {"device_count": 1, "get_device_properties": properties, "mem_get_info": (60 * GIB, 80 * GIB)}
    for name in ("set_device", "graph_pool_handle", "Stream", *answers):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name, **__: answers.get(name))
    for name in "_start_triton", "Launcher":
        monkeypatch.setattr(executors, name, lambda *_: None)
    monkeypatch.setattr(executors, "available_memory", lambda: 92 * GIB)
    monkeypatch.setattr(executors.psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB))
    assert executors.Gpu(0, utilization=None).free_bytes() == pytest.approx(expected)
