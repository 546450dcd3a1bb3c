"""The check at every start passes what is exact, and names the kernel that is not."""

import re
from functools import partial

import pytest
import torch

from tests.support.driver import Driver
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.workers.exactness.startup import check_at_start
from tf_actor.workers.kernels.deepseek import DeepSeekKernels
from tf_actor.workers.kernels.hybrid import HybridKernels
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.models.llama import Llama
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V4, SHORT_V41, write_deepseek
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama
from tf_actor.workers.selftest.checkpoints.vision import write_tiny_idefics3
from tf_actor.workers.selftest.scripts import load_message

WRITERS = {
    "qwen3_moe": partial(write_family, name="qwen3_moe"),
    "qwen3_5_moe": partial(write_family, name="qwen3_5_moe"),
    "gpt_oss": partial(write_family, name="gpt_oss"),
    "idefics3": write_tiny_idefics3,
    "deepseek_v4": partial(write_deepseek, config=SHORT_V4),
    "deepseek_v41": partial(write_deepseek, config=SHORT_V41, format="exl3"),
}


def started(kernels, folder, pages=16, **room):
    runner = Runner(kernels, load_message(folder, **room))
    runner.allocate(pages)
    runner.warm_up()
    return runner, pages


def nudge(matrix):
    """Changes the last bit of column 5."""
    matrix.view(torch.int32 if matrix.itemsize == 4 else torch.int16)[..., 5] ^= 1


def plant_in_products(kernels, monkeypatch, is_faulty):
    linear = type(kernels).linear

    def planted(self, x, weight, out, **options):
        linear(self, x, weight, out, **options)
        if is_faulty(out.shape[-2], weight, options):
            self.call(lambda: (nudge(out), out[..., 6:].mul_(1.01)))

    monkeypatch.setattr(type(kernels), "linear", planted)


@pytest.mark.cases_without_gpu(0)
@pytest.mark.parametrize("family", WRITERS)
def test_every_family_passes_and_then_serves_as_before(kernels, tmp_path, family):
    driver = Driver(kernels, WRITERS[family](tmp_path), slots=4, context=512, max_rows=512)
    before = driver.generate(range(50), 4, Sampling(seed=1, top_logprobs=5))
    assert check_at_start(driver.runner, 4 * 16) is None
    assert driver.generate(range(50), 4, Sampling(seed=1, top_logprobs=5)) == before


@pytest.mark.cases_without_gpu(0)
def test_no_page_stays_mapped(kernels, tiny_model):
    runner, pages = started(kernels, tiny_model)
    check_at_start(runner, pages)
    assert all((cache.table == pages).all() for cache in runner.passes.caches)


ROOMS = {
    "one slot": {"slots": 1},
    "a short context": {"context": 2, "slots": 8},
    "one page": {"pages": 1},
    "two rows a task": {"max_rows": 2, "slots": 1},
    "drafts": {"slots": 1, "draft_rows": 8},
    "eager": {"enforce_eager": True},
}


@pytest.mark.cases_without_gpu(0)
@pytest.mark.parametrize("room", ROOMS)
def test_it_tells_exact_from_inexact_in_any_room(kernels, tiny_model, monkeypatch, room):
    assert check_at_start(*started(kernels, tiny_model, **ROOMS[room])) is None
    plant_in_products(kernels, monkeypatch, lambda rows, *_: rows > 1)
    with pytest.raises(OperatorError, match=r"Kernel linear \(call \d in layer 0\).*--allow-inexact"):
        check_at_start(*started(kernels, tiny_model, **ROOMS[room]))


@pytest.mark.cases_without_gpu(0)
def test_a_product_of_experts_is_named_with_its_shapes_and_value(kernels, tmp_path, monkeypatch):
    plant_in_products(
        kernels,
        monkeypatch,
        lambda pairs, weight, options: options.get("routing") and not weight.gated and pairs > 72,
    )
    with pytest.raises(OperatorError) as refusal:
        check_at_start(*started(kernels, WRITERS["qwen3_moe"](tmp_path)))
    found = re.search(
        r"Kernel linear \(call 5 in layer 0\).* out\[5\] is (\S+) instead of (\S+)\. .* out \[[\d, ]+, 96\]",
        str(refusal.value),
    )
    assert found, refusal.value
    assert 0 < abs(float(found[1]) / float(found[2]) - 1) < 0.01


@pytest.mark.cases_without_gpu(0)
@pytest.mark.parametrize("room", ROOMS)
def test_a_recurrence_that_depends_on_its_batch_is_named_in_any_room(kernels, tmp_path, monkeypatch, room):
    folder, own = write_family(tmp_path, "qwen3_5"), type(HybridKernels.of(kernels))
    assert check_at_start(*started(kernels, folder, **ROOMS[room])) is None
    delta_rule = own.delta_rule

    def planted(self, x, rule, cache, layer, batch, out):
        delta_rule(self, x, rule, cache, layer, batch, out)
        kernels.call(lambda: out[:, 6].add_((len(out) > 1) / 8))

    monkeypatch.setattr(own, "delta_rule", planted)
    with pytest.raises(OperatorError, match=r"hybrid\.delta_rule \(call 1 in layer 0\)"):
        check_at_start(*started(kernels, folder, **ROOMS[room]))


@pytest.mark.cases_without_gpu(0)
def test_one_of_deepseeks_own_kernels_is_named(kernels, tmp_path, monkeypatch):
    own = type(DeepSeekKernels.of(kernels))
    expand = own.expand

    def planted(self, update, mix, residuals):
        expand(self, update, mix, residuals)
        kernels.call(lambda: residuals.mul_(1 + (len(residuals) > 16) / 64))

    monkeypatch.setattr(own, "expand", planted)
    with pytest.raises(OperatorError, match=r"deepseek\.expand \(call 1 in layer 0\)"):
        check_at_start(*started(kernels, WRITERS["deepseek_v41"](tmp_path)))


@pytest.mark.cases_without_gpu(0)
def test_a_fault_in_deepseeks_head_is_named(kernels, tmp_path, monkeypatch):
    """It is the last kernel, so the trace must also find no fault with any before it."""
    linear = type(kernels).linear

    def planted(self, x, weight, out, *others, **options):
        linear(self, x, weight, out, *others, **options)
        if out.shape == (1, SHORT_V41["vocab_size"]):
            kernels.call(lambda: out.mul_(1.01))

    monkeypatch.setattr(type(kernels), "linear", planted)
    with pytest.raises(OperatorError, match=r"round of 1 .* Kernel linear \(call 1 in the head\)"):
        check_at_start(*started(kernels, WRITERS["deepseek_v41"](tmp_path)))


@pytest.mark.cases_without_gpu(0)
def test_a_new_kernel_that_works_on_parts_is_named(kernels, tiny_model, monkeypatch):
    def scale_parts(self, parts):
        self.call(lambda: parts[1].mul_(1 + (parts.shape[1] > 16) / 64))

    def logits(self, batch):
        self._kernels.scale_parts(self.carried()[0][: batch.rows].unflatten(1, (3, -1)).transpose(0, 1))
        return plain_logits(self, batch)

    plain_logits = Llama.logits
    monkeypatch.setattr(Kernels, "scale_parts", scale_parts, raising=False)
    monkeypatch.setattr(Llama, "logits", logits)
    with pytest.raises(OperatorError, match=r"Kernel scale_parts .* parts\[32\] is .* parts \[3, \d+, 32\]"):
        check_at_start(*started(kernels, tiny_model))


@pytest.mark.cases_without_gpu(1)
def test_a_kernel_that_differs_only_in_replay_is_named(kernels, tmp_path, monkeypatch):
    """As if a graph held a stale argument."""
    norm, run = type(kernels).rms_norm, type(kernels).run
    is_replay, recorded = torch.zeros((), device=kernels.device), set()

    def planted_run(self, calls, replay_key=None):
        is_replay.fill_(replay_key in recorded)
        recorded.update({replay_key} - {None})
        run(self, calls, replay_key)

    def planted_norm(self, x, gain, eps, out, *others):
        norm(self, x, gain, eps, out, *others)
        self.call(lambda: out.add_(is_replay / 8))

    monkeypatch.setattr(type(kernels), "run", planted_run)
    monkeypatch.setattr(type(kernels), "rms_norm", planted_norm)
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1)
    room = {"slots": 1, "max_rows": affordable(kernels, 64, 2)}
    with pytest.raises(OperatorError, match=r"in a replayed decode round.* rms_norm \(call 1 in layer 0\)"):
        check_at_start(*started(kernels, folder, **room))


@pytest.mark.cases_without_gpu(0)
def test_an_inexact_runner_may_be_allowed_and_keeps_no_tracing(kernels, tiny_model, monkeypatch):
    plant_in_products(kernels, monkeypatch, lambda rows, *_: rows > 16)
    driver = Driver(kernels, tiny_model, allow_inexact=True)
    before, attributes = driver.generate([5, 6, 7], 3), set(vars(kernels))
    assert "Kernel linear" in check_at_start(driver.runner, 4 * 32)
    assert driver.generate([5, 6, 7], 3) == before and set(vars(kernels)) == attributes


@pytest.mark.cases_without_gpu(0)
def test_an_eager_runner_replays_nothing_and_gives_the_same_bits(kernels, tiny_model, monkeypatch):
    keys, run = [], type(kernels).run
    monkeypatch.setattr(
        type(kernels), "run", lambda self, calls, key=None: (keys.append(key), run(self, calls, key))
    )

    def reply_and_replays(**room):
        keys.clear()
        driver = Driver(kernels, tiny_model, **room)
        assert check_at_start(driver.runner, 4 * 32) is None
        return driver.generate(range(50), 6, Sampling(seed=1, top_logprobs=5)), set(keys) - {None}

    (replayed, recordings), (eager, none) = reply_and_replays(), reply_and_replays(enforce_eager=True)
    assert eager == replayed and recordings and not none
