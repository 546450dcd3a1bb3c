import os
import re
import shlex
import socket
import subprocess
import tomllib

import pytest

from tf_actor.cli.main import build_parser, main


@pytest.fixture
def plan(monkeypatch, capsys):
    """The settings and the commands of a dry run, which can reach neither network nor program."""

    def forbidden(*arguments, **_):
        pytest.fail(f"a dry run reached out: {arguments}")

    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"HF_HUB_OFFLINE": "1"})
            for module, name in ((socket, "socket"), (socket, "getaddrinfo"), (subprocess, "Popen")):
                patch.setattr(module, name, forbidden)
            assert main(["up", "--dry-run", *flags]) == 0
        settings, _, workers = capsys.readouterr().out.rpartition("\n\n")
        commands = [shlex.split(line) for line in workers.splitlines() if not line.startswith("#")]
        return tomllib.loads(settings), commands

    return run


def test_without_nodes_placeholders_stand_in(plan):
    settings, [command] = plan("--recipe", "spark2")
    assert settings["cluster"]["nodes"] == ["HEAD", "WORKER"]
    assert (command[0], command[-2]) == ("ssh", "WORKER")
    assert "worker --rank 1 --head HEAD" in command[-1]


def test_flags_override_the_recipe_and_the_command_parses(plan):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings, [command] = plan(
        *("--recipe", "spark2", "--device", "cpu", "--model", model),
        *("--nodes", "127.0.0.1,me@127.0.0.2", "--remote-command", "tf-actor"),
    )
    assert (settings["model"]["model"], settings["workers"]["device"]) == (model, "cpu")
    worker = build_parser().parse_args(shlex.split(command[-1])[1:])
    assert (command[-2], worker.rank, worker.head) == ("me@127.0.0.2", 1, "127.0.0.1")


def test_one_machine_needs_no_command(plan):
    settings, commands = plan("--recipe", "pro6000x2")
    assert (settings["workers"]["tp"], commands) == (2, [])


def test_a_manual_launch_lists_what_to_start_by_hand(plan):
    _, commands = plan("--launch", "manual", "--tp", "3")
    assert [command[:6] for command in commands] == [
        ["tf-actor", "worker", "--rank", rank, "--head", "HEAD"] for rank in "12"
    ]


@pytest.mark.parametrize(
    ("flags", "whole_gib", "verdict"),
    [
        (["--recipe", "pro6000x2"], 60.8, "fits"),
        (
            ["--model", "meta-llama/Llama-3.3-70B-Instruct", "--tp", "4", "--gpu-memory-gib", "79"],
            131.4,
            "fits",
        ),
        (
            ["--model", "meta-llama/Llama-3.3-70B-Instruct", "--tp", "2", "--gpu-memory-gib", "79"],
            131.4,
            "DOES NOT FIT",
        ),
    ],
)
def test_the_ranks_weights_add_up_to_the_published_checkpoints_size(capsys, flags, whole_gib, verdict):
    assert main(["up", "--dry-run", *flags]) == 0
    printed = capsys.readouterr().out
    assert sum(map(float, re.findall(r"rank \d: weights ([\d.]+) GiB", printed))) == pytest.approx(
        whole_gib, abs=0.3
    )
    assert f"That {verdict} in" in printed


def test_each_pool_has_its_own_keys_and_fits_its_gpus(capsys):
    assert main(["up", "--dry-run", "--recipe", "llama70b-split"]) == 0
    printed = capsys.readouterr().out
    pools = tomllib.loads(printed)["pools"]
    assert (pools["long"], pools["short"]["max_model_len"]) == ({"gpus": [0, 1, 2, 3], "tp": 4}, 16384)
    assert printed.count("That fits in") == 2


def test_the_deepseek_pack_fits_two_sparks(capsys):
    assert main(["up", "--dry-run", "--recipe", "spark2"]) == 0
    printed = capsys.readouterr().out
    weights = [*map(float, re.findall(r"rank \d: weights ([\d.]+) GiB", printed))]
    assert (
        len(weights) == 2 and 0.95 * 196 < sum(weights) < 196
    )  # the pack also has draft layers and a vision tower
    assert "That fits in" in printed and "HEAD: weights 196.0 GiB + Engram tables" in printed
