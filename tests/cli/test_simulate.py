import json

import pytest

from tf_actor.actors.scheduler import chunks
from tf_actor.cli.main import main


@pytest.mark.thorough
def test_the_two_sparks_pass_takes_its_reported_time_and_only_deadline_keeps_the_bound(capsys):
    assert main(["simulate", "--recipe", "spark2", "--json"]) == 0
    outcomes = {each["policy"]: each for each in json.loads(capsys.readouterr().out)["outcomes"]}
    assert outcomes["whole"]["long_s"] == pytest.approx(91, rel=0.02)
    assert outcomes["whole"]["longest_gap_ms"] > 89_000
    assert 1000 < outcomes["interleave"]["longest_gap_ms"] < 3000
    ours = outcomes["deadline"]
    assert ours["longest_gap_ms"] <= 200 and ours["cancel_ms"] <= 100 and ours["short_wait_ms"] <= 1000
    assert ours["long_s"] <= 1.35 * ours["long_alone_s"]


def test_the_table_says_what_is_simulated_and_what_is_reported(capsys):
    assert main(["simulate", "--policy", "whole"]) == 0
    table = capsys.readouterr().out
    assert "whole, simulated" in table and "whole, reported" in table and "deadline" not in table


def test_a_drafter_gains_by_its_acceptance_and_a_long_prompt_pays_nothing_for_it(capsys):
    def outcome(*flags):
        scene = "--streams", "1", "--prompt-tokens", "20000", "--prompt-seconds", "12"
        scene += "--decode-tokens-per-s", "35", "--expert-share", "0.0156"
        assert main(["simulate", "--policy", "deadline", "--json", *scene, *flags]) == 0
        return json.loads(capsys.readouterr().out)["outcomes"][0]

    plain, useless, good = outcome(), outcome("--acceptance", "0"), outcome("--acceptance", "0.8")
    assert useless["tokens_per_s"] == pytest.approx(plain["tokens_per_s"], rel=0.03)
    assert good["tokens_per_s"] > 1.5 * plain["tokens_per_s"]
    assert good["long_s"] <= 1.01 * plain["long_s"] and good["longest_gap_ms"] <= 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-seconds", "1"], "faster per token"),
        (["--draft-cost", "0.1"], "needs --acceptance"),
        (["--acceptance", "0.8", "--no-speculate"], "turns off"),
    ],
)
def test_figures_that_contradict_each_other_are_refused(capsys, flags, message):
    assert main(["simulate", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_broken_rule_names_its_seed(capsys, monkeypatch):
    monkeypatch.setattr(chunks.Chunks, "slice_end", lambda self, chunk, seconds: len(self.machine.steps))
    assert main(["simulate", "--check", "20"]) == 1
    assert "broke the rule" in capsys.readouterr().out
