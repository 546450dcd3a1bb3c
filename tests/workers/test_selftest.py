"""Each of the selftest's checks passes what is right, and finds the fault that it is there for."""

import re
from typing import get_args

import pytest
import torch
from msgspec import msgpack

from tests.support.driver import Driver
from tests.support.references import as_positions
from tests.workers.conftest import TRITON, cpu_kernels
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.families.formats import ROUNDED, Format
from tf_actor.protocol.families.registry import FAMILIES
from tf_actor.protocol.messages.to_worker import ToWorker
from tf_actor.workers.formats.registry import FORMATS
from tf_actor.workers.models.registry import MODELS
from tf_actor.workers.parking import Parking
from tf_actor.workers.selftest import bits
from tf_actor.workers.selftest.cases import CASES, Size
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.choices import noting_choices
from tf_actor.workers.selftest.lockstep import run_in_lockstep
from tf_actor.workers.selftest.messages import Setup
from tf_actor.workers.selftest.reference import Reference
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.scripts import FULL, SHORT, load_for, load_message, start_runner
from tf_actor.workers.selftest.values import check_values


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(Setup("", "cpu", str(tmp_path_factory.mktemp("selftest"))))
    rig.cpu = cpu_kernels(2)
    return rig


def after_norms(monkeypatch, kernels, change):
    """`change` gets the output of each norm."""
    norm = type(kernels).rms_norm

    def planted(self, x, gain, eps, out, *others, **options):
        norm(self, x, gain, eps, out, *others, **options)
        self.call(lambda: change(out))

    monkeypatch.setattr(type(kernels), "rms_norm", planted)


def test_every_family_and_format_has_a_case(rig):
    specs = [load_message(case.checkpoint(rig.folder, Size())).spec for case in CASES.values()]
    decoders = {name: getattr(family.config, "decoder", family.config) for name, family in FAMILIES.items()}
    assert {decoders[spec.family] for spec in specs} == set(decoders.values()) and set(FAMILIES) == set(
        MODELS
    )
    stored = {type(format) for spec in specs for format in spec.formats.quantised}
    assert stored | {*map(type, ROUNDED.values())} == set(FORMATS) == set(get_args(Format))


def test_every_familys_spec_reaches_a_worker_whole(rig):
    for case in CASES.values():
        load = load_message(case.checkpoint(rig.folder, Size()))
        assert type(load.spec) is FAMILIES[load.spec.family].spec
        assert msgpack.decode(msgpack.encode(load), type=ToWorker) == load


@pytest.mark.parametrize(
    "name",
    [
        "idefics3",
        "qwen3_5 with images",
        "mxfp4",
        "int4",
        "nvfp4 and fp8, mixed",
        "gptq, reordered",
        "exl3",
        "fp8 cache",
        "deepseek_v41 in fp8 and fp4",
    ],
)
def test_sound_kernels_pass(rig, name):
    checks = check_values, bits.check_batches, bits.check_slices, bits.check_graphs
    outcomes = [check(rig, CASES[name]) for check in checks]
    assert [(each.status, each.detail) for each in outcomes] == [("passed", "")] * 4


@pytest.mark.parametrize("name", ["llama3", "deepseek_v41"])
def test_values_that_are_a_little_wrong_fail(rig, monkeypatch, name):
    after_norms(monkeypatch, rig.cpu, lambda out: out.mul_(1.01))
    outcome = check_values(rig, CASES[name])
    assert outcome.status == "failed" and re.search(r"logprob of token \d+ is \S+ instead of", outcome.detail)


def test_a_kernel_that_differs_in_large_rounds_alone_is_named(rig, monkeypatch):
    after_norms(monkeypatch, rig.cpu, lambda out: out[:, 7].mul_(1 + 1e-3 * (len(out) == 40)))
    outcome = bits.check_batches(rig, CASES["qwen3_moe"])
    assert outcome.status == "failed"
    assert re.search(r"rms_norm \(call 1 in layer 0\).* 635, out\[7\] is .* x \[40, 96\]", outcome.detail)


def test_a_chunk_that_is_parked_with_loss_fails(rig, monkeypatch):
    unpark = Parking.unpark

    def lossy_unpark(self, *arguments):
        unpark(self, *arguments)
        for tensor in self._carried:
            tensor.copy_(tensor.half())

    monkeypatch.setattr(Parking, "unpark", lossy_unpark)
    outcome = bits.check_slices(rig, CASES["llama3"])
    assert outcome.status == "failed" and "rms_norm (call 2 in layer 0)" in outcome.detail


def test_a_kernel_that_differs_in_replay_is_named(rig, monkeypatch):
    run, is_replay = type(rig.cpu).run, torch.zeros(())

    def planted_run(self, calls, replay_key=None):
        is_replay.fill_(replay_key is not None)
        run(self, calls, replay_key)

    monkeypatch.setattr(type(rig.cpu), "run", planted_run)
    after_norms(monkeypatch, rig.cpu, lambda out: out.add_(is_replay / 1024))
    outcome = bits.check_graphs(rig, CASES["gpt_oss"])
    assert outcome.status == "failed" and re.search(r"in replayed rounds .* Kernel rms_norm", outcome.detail)


@pytest.mark.parametrize("configurations", [TRITON], indirect=True)
@pytest.mark.parametrize("error", [0.5, torch.nan], ids=["wrong", "nan"])
def test_one_wrong_value_on_a_device_names_its_kernel(kernels, tmp_path, monkeypatch, error):
    after_norms(monkeypatch, kernels, lambda out: out[3:4, 9].add_(error))
    scale, folder = affordable(kernels, FULL, SHORT), write_family(tmp_path, "qwen3_moe", num_hidden_layers=1)
    problem = run_in_lockstep(start_runner(kernels, load_for(folder, scale)), cpu_kernels(2), scale).problem
    assert re.search(r"Kernel rms_norm \(call 1 .* out\[3, 9\] is \S+ instead of .* x \[\d+, 96\]", problem)


@pytest.mark.parametrize("configurations", [TRITON], indirect=True)
def test_a_kernel_that_writes_nothing_is_named(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(type(kernels), "norm_heads", lambda *_: None)
    scale, folder = affordable(kernels, FULL, SHORT), write_family(tmp_path, "qwen3", num_hidden_layers=1)
    problem = run_in_lockstep(start_runner(kernels, load_for(folder, scale)), cpu_kernels(2), scale).problem
    assert problem.startswith("Kernel norm_heads (call 1")


def comparisons_with_nudged_routers(folder, monkeypatch, nudge):
    """With a reference that follows our choices, and with one that makes its own."""
    kernels = cpu_kernels(2)
    route = type(kernels).route

    def planted(self, scores, *others, **options):
        self.call(lambda: scores[:, 0].add_(nudge))
        return route(self, scores, *others, **options)

    monkeypatch.setattr(type(kernels), "route", planted)
    driver, prompt = Driver(kernels, write_family(folder, "qwen3_moe")), [5, 6, 7]
    with noting_choices(driver.runner, 0) as choices:
        reply = driver.generate(prompt, 300)
    compared = *as_positions(prompt, reply), torch.bfloat16
    return Reference(folder, choices).compare(*compared), Reference(folder).compare(*compared)


def test_a_tie_that_falls_the_other_way_is_no_fault(tmp_path, monkeypatch):
    """The nudge is of the size of a rounding to bfloat16."""
    followed, alone = comparisons_with_nudged_routers(tmp_path, monkeypatch, 0.02)
    assert followed.problem is None and followed.largest_error < 0.1 and alone.largest_error > 0.3


def test_a_choice_that_is_no_tie_is_a_fault(tmp_path, monkeypatch):
    followed, _ = comparisons_with_nudged_routers(tmp_path, monkeypatch, 1.0)
    assert re.match(r"In layer 0, position \d+ took an expert", followed.problem)
