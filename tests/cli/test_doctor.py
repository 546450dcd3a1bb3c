"""Preflight, as a shell sees it."""

import time

import pytest

from tests.recipes.machines import install_driver, write_hollow_model, write_script
from tests.support.server import run_command, short_folder


@pytest.fixture
def tf_actor(monkeypatch, tmp_path):
    """On a machine with no GPU and no hub."""
    install_driver(monkeypatch, tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with short_folder() as folder:
        yield lambda *arguments: run_command(folder, *arguments, "--port", 0)


def test_doctor_shows_its_passes(tf_actor, tmp_path):
    result = tf_actor("doctor", "--model", write_hollow_model(tmp_path))
    *lines, _, summary = result.stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["ok", each] for each in ("model", "ports", "access", "memory", "disk")
    ]
    assert (result.returncode, summary) == (0, "No problems found.")


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_spark2_on_a_plain_machine_says_at_once_all_that_is_missing(tf_actor, command):
    began = time.monotonic()
    result = tf_actor(command, "--recipe", "spark2")
    assert time.monotonic() - began < 10
    problems = [line for line in (result.stdout + result.stderr).splitlines() if line.startswith("problem")]
    for expected in ("Give --nodes HEAD,WORKER", "No GPU is visible", "DeepSeek-V4.1-Flash"):
        assert any(expected in line for line in problems), expected
    assert result.returncode == 1
    assert "ok " not in result.stderr


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_another_nodes_words_are_printed_as_text(tf_actor, tmp_path, command):
    ssh = write_script(tmp_path / "ssh", r"printf '\033[2J[bold]gone' >&2; exit 255")
    cluster = "--nodes", "127.0.0.1,127.0.0.2", "--tp", 2, "--control-port", 0, "--ssh-command", ssh
    result = tf_actor(command, "--model", write_hollow_model(tmp_path), *cluster)
    assert result.returncode == 1
    assert r"(\x1b[2J[bold]gone)" in result.stdout + result.stderr
