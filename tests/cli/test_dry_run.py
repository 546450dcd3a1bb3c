import os
import re
import shlex
import socket
import subprocess
import tomllib

import pytest
import torch
from safetensors.torch import save_file

from tests.recipes.machines import write_hollow_model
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
        (["--recipe", "llama70b-spark"], 39.8, "fits"),
        (["--recipe", "gemma31b-pro6000"], 29.3, "fits"),
        (["--recipe", "qwen35b-spark"], 21.9, "fits"),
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
    assert len(weights) == 2 and 0.95 * 196 < sum(weights) < 196  # The pack also has a vision tower.
    assert "That fits in" in printed and "HEAD: weights 196.0 GiB + Engram tables" in printed


@pytest.mark.parametrize(
    ("config", "tokenizer", "named"),
    [
        ({"model_type": "mistral3"}, "tokenizer.json", "'mistral3' is not supported"),
        (
            {"quantization_config": {"quant_algo": "W4A8_AWQ"}},
            "tokenizer.json",
            "'W4A8_AWQ' is not supported",
        ),
        ({}, "tekken.json", "has only tekken.json"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(capsys, tmp_path, config, tokenizer, named):
    (write_hollow_model(tmp_path, **config) / "tokenizer.json").rename(tmp_path / tokenizer)
    assert main(["up", "--dry-run", "--model", str(tmp_path)]) == 1
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(("last_value", "planned"), [(0, "4 MiB"), (1, "8 MiB")])
def test_a_head_that_differs_from_its_tied_embedding_is_planned_for(capsys, tmp_path, last_value, planned):
    write_hollow_model(tmp_path, vocab_size=1 << 15, tie_word_embeddings=True)
    embedding, head = (torch.zeros(1 << 15, 64, dtype=torch.bfloat16) for _ in range(2))
    head[-1, -1] = last_value
    save_file(
        {"model.embed_tokens.weight": embedding, "lm_head.weight": head}, tmp_path / "model.safetensors"
    )
    assert main(["up", "--dry-run", "--model", str(tmp_path)]) == 0
    assert f"rank 0: weights {planned} +" in capsys.readouterr().out


def test_a_drafter_is_planned_for_if_it_is_here(capsys, tmp_path):
    def planned(*flags):
        model = write_hollow_model(tmp_path / "model", vocab_size=1 << 15)
        return main(["up", "--dry-run", "--model", str(model), "--draft-model", *flags]), "".join(
            capsys.readouterr()
        )

    drafter, absent = str(write_hollow_model(tmp_path / "drafter")), str(tmp_path / "absent")
    assert "weights 8 MiB +" in planned("none")[1] and "weights 14 MiB +" in planned(drafter)[1]
    assert "leaves out --draft-model" in planned("someone/uncached")[1]
    assert planned(absent)[0] == 1 and planned(absent, "--no-speculate")[0] == 0


def test_an_fp8_cache_is_planned_at_half_the_size(capsys):
    for flags, size in ((), "40.0"), (("--kv-cache-dtype", "fp8"), "20.0"):
        assert main(["up", "--dry-run", "--recipe", "llama70b-spark", *flags]) == 0
        assert f"KV {size} GiB" in capsys.readouterr().out


def test_a_cache_of_latents_cannot_be_fp8(capsys):
    assert main(["up", "--dry-run", "--recipe", "spark2", "--kv-cache-dtype", "fp8"]) == 1
    assert "--kv-cache-dtype fp8 is not for" in capsys.readouterr().err
