import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants

from tests.recipes.machines import (
    GIB,
    H100,
    PRO_6000,
    RUN_HERE,
    SPARK,
    install_driver,
    write_hollow_model,
    write_script,
    write_spark_sys,
)
from tests.support.server import planted
from tf_actor.protocol.system import network
from tf_actor.recipes.loading import load_recipe, resolve_settings
from tf_actor.recipes.setup.fetching import fetch_checkpoint
from tf_actor.recipes.setup.preflight import facts, remote, survey
from tf_actor.recipes.setup.preflight.survey import preflight
from tf_actor.workers.selftest.checkpoints.drafters import DFLASH, write_block_drafter

HUB_MODEL = "someone/stubbed"
TWO_NODES = {"nodes": "127.0.0.1,127.0.0.2", "tp": 2}


@pytest.fixture(autouse=True)
def hub(mock_hub, tmp_path):
    """Has one model, whose weights it lists as larger than they are."""
    mock_hub.folder = write_hollow_model(tmp_path / "published")
    mock_hub.sizes = {"model.safetensors": GIB}
    mock_hub.publish(HUB_MODEL, mock_hub.folder)
    return mock_hub


def cache(hub):
    """Returns the model's snapshot, with all its files."""
    folder = fetch_checkpoint(HUB_MODEL, None, lambda done, total: None)
    hub.paths.clear()
    return folder


@pytest.fixture
def check(tmp_path):
    """The findings that are not passes, as lines."""

    def run(ssh=RUN_HERE, free_memory=64 * GIB, **flags):
        usual = {
            "model": str(write_hollow_model(tmp_path / "model")),
            "ssh_command": write_script(tmp_path / "ssh", ssh),
            "device": "cpu",
            "port": 0,
            "control_port": 0,
        }
        findings = preflight(resolve_settings(load_recipe("local"), {}, usual | flags), free_memory)
        return [f"{each.level} {each.topic}: {each.text}" for each in findings if each.level != "ok"]

    return run


@pytest.fixture
def with_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(facts, "torch_has_cuda", lambda: True)
    return partial(install_driver, monkeypatch, tmp_path)


def test_two_sound_nodes_pass_despite_a_talkative_login(check):
    assert check(ssh=f"printf 'Welcome \\377'; {RUN_HERE}", **TWO_NODES) == []


@pytest.mark.parametrize(
    ("ssh", "expected"),
    [
        ("echo 'Host key verification failed.' >&2; exit 255", "is unknown. Run `ssh 127.0.0.2` once"),
        ("echo 'REMOTE HOST IDENTIFICATION HAS CHANGED!' >&2; exit 255", "ssh-keygen -R"),
        ("echo 'me@host: Permission denied (publickey).' >&2; exit 255", "ssh-copy-id 127.0.0.2"),
        ("echo 'port 22: Connection refused' >&2; exit 255", "cannot reach 127.0.0.2 (port 22: Connection"),
        ("echo 'python: No module named tf_actor' >&2; exit 1", "tf-actor is not found on 127.0.0.2"),
        ("exit 2", "tf-actor failed on 127.0.0.2 (status 2"),
        ("""echo 'tf-actor facts: {"version": "0.0.1"}'""", "127.0.0.2 has tf-actor 0.0.1"),
        ("echo 'tf-actor facts: {'", "cannot be read"),
    ],
)
def test_each_failure_of_ssh_has_its_own_cure(check, ssh, expected):
    [line] = check(ssh=ssh, **TWO_NODES)
    assert line.startswith("problem ssh") and expected in line


def test_a_missing_ssh_differs_from_a_missing_tf_actor(check, tmp_path):
    [no_ssh] = check(ssh_command=str(tmp_path / "absent"), **TWO_NODES)
    [no_program] = check(remote_command=str(tmp_path / "absent"), **TWO_NODES)
    assert "Install OpenSSH" in no_ssh and "name it with --remote-command" in no_program


def test_silent_nodes_are_waited_for_together(check, monkeypatch):
    monkeypatch.setattr(remote, "ANSWER_SECONDS", 1)
    began = time.monotonic()
    lines = check(ssh="exec sleep 60", nodes="127.0.0.1,127.0.0.2,127.0.0.3,127.0.0.4", tp=4)
    assert ["did not answer within 1 s" in line for line in lines] == [True] * 3
    assert time.monotonic() - began < 2.9


def test_a_manual_launch_checks_only_this_node_and_its_one_rank(check, with_gpus):
    with_gpus(PRO_6000)
    lines = check(ssh="exit 255", launch="manual", device="cuda", **TWO_NODES)
    assert [line for line in lines if line.startswith("problem")] == []


def test_the_first_node_must_be_this_machine_and_within_the_others_reach(check, monkeypatch):
    monkeypatch.setattr(network, "is_own_address", lambda address: address == "127.0.0.1")
    [line] = check(nodes="127.0.0.2,127.0.0.1", tp=2)
    assert "The first node, 127.0.0.2, is not this machine" in line
    [line] = check(**TWO_NODES)
    assert "which no other machine can reach" in line


def test_every_fault_is_told_at_once(check, tmp_path, with_gpus):
    with_gpus()
    model = write_hollow_model(tmp_path / "other", 8 * GIB, model_type="mamba")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        lines = check(model=str(model), node_count=2, tp=2, device="cuda", port=port, free_memory=GIB)
    topics = [line.partition(":")[0].removeprefix("problem ") for line in lines]
    assert topics == ["nodes", "model", "ports", "devices", "memory"]
    assert "take 4.0 GiB on this machine" in lines[-1]


def test_the_control_port_matters_only_if_somebody_joins(check):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert check(control_port=port, tp=2) == []
        [line] = check(control_port=port, **TWO_NODES)
    assert "the port is in use" in line and "--control-port" in line
    [line] = check(control_port=port, port=port, **TWO_NODES)
    assert f"are both {port}" in line


def test_shards_and_unknown_keys_are_named_before_any_loading(check, tmp_path):
    model = write_hollow_model(tmp_path / "sharded", name="model-1.safetensors", novel_scale=2)
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}))
    assert "lacks model-2.safetensors" in check(model=str(model))[0]
    (model / "model-2.safetensors").write_bytes((model / "model-1.safetensors").read_bytes()[:-1])
    assert "incomplete model-2.safetensors" in check(model=str(model))[0]
    write_hollow_model(model, name="model-2.safetensors", novel_scale=2)
    [line] = check(model=str(model))
    assert line.startswith("warning model") and "novel_scale" in line


def test_more_ranks_than_heads_are_refused(check):
    assert check(tp=5) == ["problem model: --tp 5 is more than the model's 4 attention heads."]


@pytest.mark.parametrize(("free", "levels"), [(7, ["problem"]), (9, ["warning"]), (10, [])])
def test_ranks_on_one_cpu_share_its_memory(check, hub, free, levels):
    hub.sizes["model.safetensors"] = 8 * GIB
    lines = [line for line in check(model=HUB_MODEL, tp=2, free_memory=free * GIB) if " memory:" in line]
    assert [line.split()[0] for line in lines] == levels
    assert all("8.0 GiB (4.0 GiB a rank)" in line for line in lines)


def test_each_gpu_must_hold_its_share(check, with_gpus):
    with_gpus(PRO_6000, ("GPU-dd44", "NVIDIA RTX PRO 6000", (97887, 16384)))
    model = {"model": "meta-llama/Llama-3.1-8B", "load_format": "dummy"}
    [line] = check(**model, device="cuda", tp=2, free_memory=GIB)
    assert "problem memory: The weights take 7.5 GiB on GPU 1 of this machine" in line
    assert "Of its 16.0 GiB free, 6.4 GiB may be used" in line
    assert "3 GPUs are needed on this machine, which shows 2" in check(device="cuda", tp=3)[0]


def test_without_a_plan_a_gpu_must_hold_the_files(check, tmp_path, with_gpus):
    with_gpus(PRO_6000)
    model = write_hollow_model(tmp_path / "large", 90 * GIB, model_type="mamba")
    assert "problem memory: The weights take 90.0 GiB on GPU 0" in check(model=str(model), device="cuda")[-1]


@pytest.mark.parametrize(
    ("available", "utilization", "levels"),
    [(113, None, []), (113, 0.9, ["warning"]), (106, None, ["warning"]), (101, None, ["problem"])],
)
def test_a_sparks_system_and_reserve_both_come_out_of_its_memory(
    check, with_gpus, monkeypatch, available, utilization, levels
):
    with_gpus(SPARK)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0, total=121 * GIB))
    spark = {name: load_recipe("spark2").values[name] for name in ("model", "device", "parallel")}
    flags = {"load_format": "dummy", "launch": "manual", "gpu_memory_utilization": utilization}
    lines = check(**spark, **flags, **TWO_NODES, free_memory=available * GIB)
    assert [line.split()[0] for line in lines if " memory:" in line] == levels


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_random_weights_need_neither_the_hub_nor_any_disk(check, hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    assert (check(model="meta-llama/Llama-3.1-8B", load_format="dummy"), hub.paths) == ([], [])
    assert (check(model=HUB_MODEL, load_format="dummy"), [name for name, *_ in hub.sent]) == (
        [],
        ["config.json"],
    )


@pytest.mark.parametrize(
    ("machine", "tp", "version", "expected"),
    [
        ("aarch64", 2, (2, 28, 9), ["problem nccl: this machine has NCCL 2.28.9"]),
        ("aarch64", 2, None, ["warning nccl"]),
        ("aarch64", 2, (2, 29, 3), []),
        ("aarch64", 1, (2, 28, 9), []),
        ("x86_64", 2, (2, 28, 9), []),
    ],
)
def test_several_ranks_on_arm_need_a_recent_nccl(
    check, with_gpus, monkeypatch, machine, tp, version, expected
):
    with_gpus(PRO_6000, H100)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(facts, "nccl_version", lambda: version)
    for line, start in zip(check(device="cuda", tp=tp), expected, strict=True):
        assert line.startswith(start)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_nccl_is_asked_for_its_version_where_torch_would_find_it(tmp_path):
    wheels, preloaded = tmp_path / "nvidia/nccl/lib/libnccl.so.2", tmp_path / "built.so"
    wheels.parent.mkdir(parents=True)
    for library, code in ((wheels, 22809), (preloaded, 23007)):
        source = f"int ncclGetVersion(int *code) {{ *code = {code}; return 0; }}"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True
        )
    program = (
        sys.executable,
        "-c",
        "from tf_actor.recipes.setup.preflight.nccl import *; print(nccl_version())",
    )
    for variables, expected in (({}, "(2, 28, 9)"), ({"LD_PRELOAD": str(preloaded)}, "(2, 30, 7)")):
        environment = os.environ | planted(tmp_path) | variables
        assert subprocess.check_output(program, env=environment, text=True).strip() == expected


def test_another_nodes_faults_bear_its_name(check, with_gpus, tmp_path):
    with_gpus(SPARK)
    elsewhere = f'$(echo "$last" | sed s,{tmp_path}/model,{tmp_path}/absent,)'
    ssh = f'for last; do :; done; CUDA_VISIBLE_DEVICES= exec sh -c "{elsewhere}"'
    text = "\n".join(check(ssh=ssh, device="cuda", **TWO_NODES))
    assert "No GPU is visible on 127.0.0.2" in text and "No GPU is visible on this machine" not in text
    assert "problem disk: 127.0.0.2 has no weights" in text


def test_a_cached_model_needs_no_hub(check, hub):
    commit = cache(hub).name
    assert (check(model=HUB_MODEL), check(model=HUB_MODEL, revision=commit), hub.paths) == ([], [], [])


def test_the_revision_that_is_asked_for_is_checked(check, hub):
    cache(hub)
    hub.publish(HUB_MODEL, write_hollow_model(hub.folder, model_type="mamba"), "next")
    assert "'mamba' is not supported" in check(model=HUB_MODEL, revision="next")[0]
    assert check(model=HUB_MODEL) == []


def test_another_node_finds_a_tags_weights_by_their_commit(check, hub, monkeypatch, tmp_path):
    hub.publish(HUB_MODEL, write_hollow_model(hub.folder, 2 << 20), "v2")
    fetch_checkpoint(HUB_MODEL, "v2", lambda done, total: None)
    theirs = shutil.copytree(hub.cache, tmp_path / "theirs", True, shutil.ignore_patterns("refs"))
    monkeypatch.setenv("HF_HUB_CACHE", str(theirs))
    flags = TWO_NODES | {"model": HUB_MODEL, "revision": "v2", "port": 0, "control_port": 0, "device": "cpu"}
    flags["ssh_command"] = write_script(tmp_path / "ssh", RUN_HERE)
    findings = preflight(resolve_settings(load_recipe("local"), {}, flags), 64 * GIB)
    assert "The weights are on 127.0.0.2 already." in [each.text for each in findings]


def test_disk_is_needed_only_for_the_missing_shards_and_for_none_without_a_network(check, hub, monkeypatch):
    cache(hub)
    (hub.folder / "model.safetensors").unlink()
    for name, size in ("model-1", 1 << 20), ("model-2", 2 << 20), ("model-stale", 3 << 20):
        write_hollow_model(hub.folder, size, f"{name}.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.publish(HUB_MODEL, hub.folder)
    shard = cache(hub) / "model-2.safetensors"
    shard.resolve().unlink()
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    [line] = check(model=HUB_MODEL)
    assert line.startswith(f"problem disk: 2 MiB must be downloaded to {hub.cache}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert check(model=HUB_MODEL) == []


def test_an_adapter_beside_whole_weights_is_refused(check, tmp_path):
    for name in "adapter_config.json", "adapter_model.safetensors":
        (write_hollow_model(tmp_path / "model") / name).write_text("{}")
    [line] = check()
    assert line.startswith("problem model") and "has an adapter beside its weights" in line


def test_shards_of_an_earlier_save_are_neither_checked_nor_counted(check, tmp_path):
    model = write_hollow_model(tmp_path / "sharded", name="model-1.safetensors")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"hollow": "model-1.safetensors"}}')
    write_hollow_model(model, 90 * GIB, "model-large.safetensors")
    (model / "model-cut.safetensors").write_text("cut short")
    assert check(model=str(model)) == []


def test_a_hub_without_sizes_is_only_a_warning(check, hub):
    hub.sizes["model.safetensors"] = None
    [line] = check(model=HUB_MODEL)
    assert line.startswith("warning model: Memory and disk are unchecked") and "lists no size" in line


def test_a_silent_hub_is_not_waited_for(check, hub, monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setattr(survey, "HUB_SECONDS", 0.2)
    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: released.wait(60))
    [line] = [line for line in check(model=HUB_MODEL) if " model:" in line]
    released.set()
    assert line.startswith(f"warning model: {HUB_MODEL} is unchecked")


@pytest.mark.parametrize(
    ("layout", "variables", "expected"),
    [
        ({}, {}, []),
        ({}, {"NCCL_IB_HCA": "roceP2p1s0f0:1,rocep1s0f0:1"}, []),
        ({}, {"NCCL_IB_HCA": "rocep1s0f0"}, ["calls for '=rocep1s0f0,roceP2p1s0f0'"]),
        ({"twin_state": "1: DOWN"}, {}, ["roceP2p1s0f0 is down"]),
        ({"twin": ()}, {}, ["roceP2p1s0f0 has no RoCE v2 entry"]),
        (None, {}, ["lo has no RoCE device"]),
    ],
)
def test_a_slow_link_between_gpus_is_a_warning(
    check, with_gpus, monkeypatch, tmp_path, layout, variables, expected
):
    with_gpus(SPARK)
    root = tmp_path if layout is None else write_spark_sys(tmp_path / "sys", **layout)
    monkeypatch.setattr(facts, "link_towards", partial(network.link_towards, sys_root=root))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    lines = check(launch="manual", device="cuda", **TWO_NODES)
    for line, text in zip(lines, expected, strict=True):
        assert line.startswith("warning link") and text in line
    assert check(launch="manual", **TWO_NODES) == []


def test_a_drafter_is_checked_as_at_the_start(check, tmp_path):
    drafter = write_block_drafter(tmp_path / "drafter", DFLASH)
    [misfit] = check(draft_model=str(drafter))
    assert misfit.startswith("problem model") and "its hidden_size is 96, and the model's is 64" in misfit
    assert "--draft-model takes" in check(draft_model=str(tmp_path / "absent"))[0]
    assert check(draft_model=str(drafter), speculate=False) == []


def test_every_node_needs_a_drafters_folder(check, tiny_model, tmp_path):
    drafter = write_block_drafter(tmp_path / "drafter", DFLASH)
    flags = TWO_NODES | {"model": str(tiny_model), "draft_model": str(drafter)}
    assert not [line for line in check(**flags) if "drafter" in line]
    [line] = [line for line in check(f"rm -r {drafter}; {RUN_HERE}", **flags) if "127.0.0.2 has no" in line]
    assert f"no drafter's weights in {drafter}" in line
