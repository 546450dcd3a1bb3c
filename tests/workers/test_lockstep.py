"""A device that rounds a value the other way is judged for that once, and not again in the kernels that read it."""

import torch

from tests.workers.conftest import cpu_kernels
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.kernels.deepseek import DeepSeekKernels, Rounding
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V41, write_deepseek
from tf_actor.workers.selftest.lockstep import run_in_lockstep
from tf_actor.workers.selftest.scripts import SHORT, load_for, start_runner


def test_the_cpu_follows_a_key_that_it_rounded_to_the_zero_already_there(tmp_path, monkeypatch):
    kernels, scale, planted = CpuKernels(1), SHORT, []
    own = DeepSeekKernels.of(kernels)
    store = own.store

    def raise_a_zero(keys):
        """In each key of the first chunk."""
        is_zero = keys.view(torch.int32) == 0
        for page, row in [] if planted else (keys.any(-1) & is_zero.any(-1)).nonzero().tolist():
            planted.append(key := keys[page, row])
            key[is_zero[page, row].int().argmax()] = key.abs().max() * 0.4

    def store_otherwise(x, shelf, batch, rotary=None, rounding=Rounding.NONE):
        store(x, shelf, batch, rotary, rounding)
        if rounding == Rounding.MXFP4:
            kernels.call(lambda: raise_a_zero(shelf.rows))

    monkeypatch.setattr(own, "store", store_otherwise)
    monkeypatch.setattr(CpuKernels, "make_raw_pages", lambda _, *shape: torch.zeros(shape, dtype=torch.uint8))
    device = start_runner(kernels, load_for(write_deepseek(tmp_path, SHORT_V41), scale))
    planted.clear()
    assert run_in_lockstep(device, cpu_kernels(2), scale).problem is None
    assert planted
