"""`tf-actor selftest` as a user runs it, and its stages when their processes fail."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from tests.support.interpreter import needs_triton
from tests.support.server import COMMAND, Job, planted, run_command, running, wait_for
from tf_actor.cli.bench.stall_report import StallFigures
from tf_actor.cli.selftest.checks import Checks
from tf_actor.cli.selftest.machine import Machine
from tf_actor.cli.selftest.plan import plan_stages
from tf_actor.cli.selftest.running import run_stage
from tf_actor.cli.selftest.serving import Speed, Stall, Workload, judge_stall
from tf_actor.cli.selftest.stage import Skipped
from tf_actor.recipes.setup.devices import Gpu
from tf_actor.workers.selftest.cases import CASES
from tf_actor.workers.selftest.drafts import DRAFTER_CASES
from tf_actor.workers.selftest.messages import Setup
from tf_actor.workers.selftest.timings import timed_cases
from tf_actor.workers.speed.sizes import TINY

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STAGES = ["values", "batches", "slices", "graphs", "drafts", "ranks"]
GB = 10**9


def selftest(command, *flags, environment):
    result = subprocess.run(
        [*command, "selftest", "--json", *flags], env=environment, capture_output=True, text=True, cwd="/"
    )
    print(result.stderr)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return {stage["name"]: stage for stage in report["stages"]}


def assert_all_passed(stages):
    assert list(stages) == STAGES
    for stage in stages.values():
        assert [(case["case"], case["status"]) for case in stage["cases"]] == [
            (name, "passed") for name in (DRAFTER_CASES if stage["name"] == "drafts" else CASES)
        ]


def installed_from_a_wheel(folder):
    """It borrows this environment's libraries, but not its editable install."""
    source, home = folder / "source", folder / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "tests"))
    venv.create(home)
    pip, offline = (sys.executable, "-m", "pip", "-q"), ("--no-deps", "--no-index")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True)
    install = *pip, "--python", home / "bin/python", "install", *offline, *folder.glob("*.whl")
    subprocess.run(install, check=True, env=environment)
    shutil.rmtree(source)
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (libraries / "borrowed.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("-packages"))
    )
    (libraries / "pytest.py").write_text("raise ImportError('the selftest must not need pytest')")
    return home / "bin/tf-actor"


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_it_passes_from_a_wheel_with_no_network_and_empty_caches(tmp_path):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    isolated = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], env={"PATH": path}).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    command, home = installed_from_a_wheel(tmp_path), tmp_path / "home"
    home.mkdir()
    stages = selftest([*isolated, command], "--device", "cpu", environment={"PATH": path, "HOME": str(home)})
    assert_all_passed(stages)
    assert not list(home.glob(".cache/huggingface/hub/*"))


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_it_names_a_batch_dependent_kernel_and_goes_on():
    environment = os.environ | planted(HERE / "batch_dependent_kernel")
    stages = selftest([COMMAND], "--device", "cpu", environment=environment)
    statuses = [stages[name]["status"] for name in ("batches", "slices", "graphs", "drafts", "ranks")]
    assert statuses == ["failed", "failed", "passed", "failed", "passed"]
    for case in stages["batches"]["cases"]:
        assert re.search(
            r"Kernel \S*norm.* at position \d+, \w+\[\d+\] is \S+ instead of .* shapes", case["detail"]
        )


@needs_triton
@pytest.mark.thorough
@pytest.mark.too_slow_for_ci  # It takes 10 to 20 minutes.
@pytest.mark.timeout(3600)
def test_the_same_stages_pass_in_the_interpreter():
    stages = selftest([COMMAND], "--device", "cuda", environment=os.environ | {"TRITON_INTERPRET": "1"})
    assert_all_passed(stages)
    assert all(
        case["figures"]["kernel_errors"]["linear"] > 1e-3 for case in stages["values"]["cases"]
    )  # 16 bits


async def reports_of(*stages):
    lines = []
    return [await run_stage(stage, lines.extend) for stage in stages], "\n".join(lines)


@pytest.mark.thorough
async def test_three_ranks_name_a_kernel_that_only_one_of_them_gets_wrong(tmp_path, monkeypatch):
    setup, cases = Setup("ranks", "cpu", str(tmp_path), ranks=3), ["deepseek_v41 in exl3", "gpt_oss"]
    [sound], _ = await reports_of(Checks("ranks", "", 240, setup, cases, crews=1))
    monkeypatch.setenv("PYTHONPATH", planted(HERE / "rank_dependent_kernel")["PYTHONPATH"])
    [faulty], text = await reports_of(Checks("ranks", "", 240, setup, cases[1:], crews=1))
    assert (sound.status, faulty.status) == ("passed", "failed")
    assert re.search(r"in 3 ranks than in one rank. Kernel attention \(call 1 in layer 0\).*rank 2", text)


@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_crash_or_a_hang_fails_its_own_case_and_no_later_stage(monkeypatch, ranks):
    monkeypatch.setenv("PYTHONPATH", planted(HERE / "broken_checks")["PYTHONPATH"])
    setup, before = Setup("batches", "cpu", "", ranks=ranks), set(psutil.Process().children())
    (broken, later), text = await reports_of(
        Checks("broken", "", 2, setup, ["passes", "crashes", "passes too", "hangs", "waits"], crews=1),
        Checks("later", "", 60, setup, ["passes"], crews=2),
    )
    assert [case.status for case in broken.cases] == ["passed", "failed", "passed", "failed", "failed"]
    assert (broken.status, later.status) == ("failed", "passed")
    _, crashed, _, hung, waiting = (case.detail for case in broken.cases)
    assert "was killed by SIGKILL.\nlast words" in crashed and "not started" in waiting
    assert "limit of 2 s" in hung and hung.count("in stand_still") == ranks
    assert "FAILED hangs" in text and "2 of 5 passed" in text
    assert set(psutil.Process().children()) <= before


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_it(tmp_path, number):
    with running(Job, ("selftest", "--device", "cpu"), {"TMPDIR": str(tmp_path)}, None) as job:
        wait_for(lambda: list(tmp_path.glob("tf-actor-selftest-*/*")), "a checkpoint")
        job.process.send_signal(number)
        assert job.wait_until_gone() != 0
    assert number == signal.SIGKILL or not list(tmp_path.glob("tf-actor-selftest-*"))


def test_one_that_is_stopped_reports_the_stages_that_ended():
    command = COMMAND, "selftest", "--json", "--device", "cpu", "--stage", "ranks", "graphs", "batches"
    environment = os.environ | planted(HERE / "broken_checks")
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if line.startswith("graphs:"))
        job.send_signal(signal.SIGINT)
        report = json.loads(job.communicate()[0])
    assert job.returncode == 1 and [stage["name"] for stage in report["stages"]] == [
        "batches",
        "graphs",
        "ranks",
    ]
    assert [len(stage["cases"]) for stage in report["stages"]] == [len(CASES), 1, 1]


@pytest.mark.thorough
async def test_ranks_that_cannot_meet_are_tried_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", planted(HERE / "garbled_collective")["PYTHONPATH"])
    setup = Setup("ranks", "cpu", str(tmp_path), ranks=2)
    [stage], text = await reports_of(Checks("ranks", "", 240, setup, list(CASES), crews=1))
    assert stage.status == "failed" and text.count("arrived changed") == 1 and "Traceback" not in text
    assert [case.seconds > 0 for case in stage.cases] == [True] + [False] * (len(CASES) - 1)


@pytest.mark.thorough
async def test_the_stages_for_a_gpu_run_on_the_cpu_at_a_tiny_size(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_ACTOR_RECIPE", "spark2")  # which is the operator's, and not for these servers
    shutil.copy(tiny_model / "config.json", tmp_path)
    workload = Workload(str(tmp_path), "cpu", 1, 2000, (64, 512), (1, 2), 64, 7000, 8000, settle_seconds=0.1)
    before = set(psutil.Process().children(recursive=True))
    (kernels, speed, stall), text = await reports_of(
        Checks("kernels", "", 240, Setup("kernels", "cpu", ""), timed_cases(TINY), crews=1),
        Speed("speed", "", 240, workload),
        Stall("stall", "", 240, workload),
    )
    print(text)
    assert [each.status for each in (kernels, speed, stall)] == ["passed"] * 3
    assert all(timing["seconds"] > 0 for case in kernels.cases for timing in case.figures["timings"])
    assert len(speed.cases) == 4 and all(case.figures["tokens_per_s"] > 0 for case in speed.cases)
    assert stall.cases[0].figures["prompt_tokens"] > 6900 and stall.cases[0].figures["gaps"] > 0
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.thorough
async def test_a_server_that_cannot_start_or_is_late_fails_its_stage(tiny_model, tmp_path):
    (refused, late), _ = await reports_of(
        Speed("speed", "", 60, Workload(str(tmp_path), "cpu")),
        Stall("stall", "", 1, Workload(str(tiny_model), "cpu")),
    )
    assert "The server exited with status 1" in refused.cases[0].detail
    assert "config.json" in refused.cases[0].detail and "limit of 1 s" in late.cases[0].detail


@pytest.mark.parametrize(("gap_ms", "status"), [(49.0, "passed"), (51.0, "failed")])
def test_a_gap_past_the_bound_fails(gap_ms, status):
    figures = dict.fromkeys(StallFigures.__struct_fields__, 1) | {"longest_gap_ms": gap_ms, "notes": []}
    assert judge_stall(msgspec.convert(figures, StallFigures), 50).status == status


def plan_for(count, free, tp=None, total=None, unified=False):
    machine = Machine("cuda", [Gpu("a GPU", free, total or free, unified)] * count, "", 16, 128 * GB, {})
    return {stage.name: stage for stage in plan_stages(machine, tp, Path())}


def test_one_gpu_compiles_in_parallel_times_alone_and_is_shared_by_two_ranks():
    stages = plan_for(1, 80 * GB)
    assert list(stages) == [*STAGES, "kernels", "speed", "stall"]
    assert (stages["values"].crews, stages["kernels"].crews) == (16, 1)
    assert stages["ranks"].setup.shares_gpu and stages["stall"].workload == Workload(ranks=1)


def test_what_the_gpus_cannot_hold_is_skipped():
    small, pair = plan_for(1, 24 * GB), plan_for(2, 24 * GB, tp=2)
    assert [name for name, stage in small.items() if isinstance(stage, Skipped)] == ["stall"]
    assert pair["stall"].workload.ranks == 2 and not pair["ranks"].setup.shares_gpu
    assert isinstance(
        plan_for(1, 24 * GB, total=80 * GB)["speed"], Skipped
    )  # the reserve is a share of the whole


def test_a_spark_is_held_to_a_bound_that_its_bandwidth_allows():
    workload = plan_for(1, 120 * GB, unified=True)["stall"].workload
    assert workload.gap_ms / 1000 > 2 * 15 * GB / (273 * GB) and workload.long_prompt_tokens == 32_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--stage", "stal"), "values, batches"),
        (("--tp", 9), "more than the 8 ranks"),
        (("--device", "cuda"), "--device cpu"),
    ],
)
def test_what_the_machine_cannot_do_is_refused(tmp_path, flags, message):
    if "cuda" in flags and torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    result = run_command(tmp_path, "selftest", *flags)
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr
