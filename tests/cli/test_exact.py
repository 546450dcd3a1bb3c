import json
import math

import pytest

from tests.cli.mock_server import MockServer, tf_actor
from tf_actor.cli.bench.timeline import Span
from tf_actor.cli.client import Reply
from tf_actor.cli.exact import runs
from tf_actor.cli.exact.cases import built_in_cases, token_ids
from tf_actor.cli.exact.outputs import Step, first_difference, parse_steps
from tf_actor.cli.exact.report import Overlap, measure_overlap
from tf_actor.protocol.errors import OperatorError


def mock(**options) -> MockServer:
    return MockServer(**{"prefill_s_per_token": 0.00002, "slice_tokens": 256} | options)


def exact(server: MockServer, capsys, *options) -> tuple[int, dict]:
    with server.serving() as url:
        status = tf_actor("exact", "--url", url, "--json", *options)
    return status, json.loads(capsys.readouterr().out)


def comparisons_that_differ(report: dict) -> set[str]:
    return {comparison for case in report["cases"] for comparison in case["differences"]}


def test_the_cases_are_fixed_cheap_and_on_the_edges():
    cases = built_in_cases()
    lengths = [len(case.request["prompt"]) for case in cases]
    assert len({case.name for case in cases}) == len(cases) >= 31
    assert {edge + offset for edge in (32, 256, 2048) for offset in (-1, 0, 1)} <= set(lengths)
    assert any(len(case.request["prompt"]) < 255 < case.total_tokens - 3 for case in cases)
    assert sum(lengths) < 12_000
    assert token_ids("", 4) == [159, 188, 75, 196]  # SHAKE128 of nothing starts 7f 9c 2b a4


@pytest.mark.parametrize(
    ("second", "difference"),
    [
        ([Step("b", 0.0, {"c": -2.0})], None),
        ([Step("x", 0.0, {"c": -2.0})], "token 1: 'b' became 'x'"),
        ([Step("b", -0.0, {"c": -2.0})], "token 1: logprob 0.0 became -0.0"),
        ([Step("b", 0.0, {"c": -2.5})], "token 1: top logprob of 'c' -2.0 became -2.5"),
        ([Step("b", 0.0, {"c": -2.0, "d": -3.0})], "token 1: top logprob of 'd' 'absent' became -3.0"),
        ([], "2 tokens became 1"),
    ],
)
def test_first_difference(second, difference):
    first = Step("a", -1.0, {})
    assert first_difference([first, Step("b", 0.0, {"c": -2.0})], [first, *second]) == difference


def test_both_formats_of_logprobs_read_alike():
    lists = {"tokens": ["token_id:7"], "token_logprobs": [-1.5], "top_logprobs": [{"token_id:9": -0.5}]}
    top = {"id": 9, "token": "b", "logprob": -0.5}
    content = {"content": [{"id": 7, "token": "a", "logprob": -1.5, "top_logprobs": [top]}]}
    assert parse_steps([lists, content]) == [Step("token_id:7", -1.5, {"token_id:9": -0.5})] * 2


def test_overlap():
    before, waiting, served = Reply(0, [1, 2]), Reply(4, [7, 8]), Reply(4, [5, 9])
    assert measure_overlap([before, waiting, served], [Span(3, 6)]) == Overlap(1, 2, 1)
    assert measure_overlap([before, waiting], [Span(7.5, math.inf)]) == Overlap(1, 1, 1)


def test_an_exact_server_passes(capsys):
    status, report = exact(mock(), capsys)
    assert (status, report["identical"], report["different"], report["skipped"]) == (0, 32, 0, [])
    assert report["cache_hits"] == sum(case["prompt_tokens"] > 32 for case in report["cases"])
    assert report["overlap"]["cases_in_flight"] >= 16


@pytest.mark.parametrize("holds_headers", [False, True])
def test_one_bit_that_depends_on_load_fails(capsys, holds_headers):
    status, report = exact(mock(drifts_under_load=True, slice_tokens=64, holds_headers=holds_headers), capsys)
    assert (status, report["ok"], comparisons_that_differ(report)) == (1, False, {"loaded"})


def test_one_bit_that_depends_on_the_cache_fails_and_is_named(capsys):
    with mock(drifts_when_cached=True, context=100).serving() as url:
        assert tf_actor("exact", "--url", url) == 1
    printed = capsys.readouterr().out
    assert "cached, token 0: logprob" in printed
    assert "skipped: longer than the context" in printed
    assert "FAILED" in printed


def test_a_run_that_met_no_prefill_fails(capsys, monkeypatch):
    monkeypatch.setattr(runs._Load, "spans", lambda load: [Span(0, 1e-9)])
    status, report = exact(mock(context=64), capsys)
    assert (status, report["different"], report["overlap"]["cases_in_flight"]) == (1, 0, 0)


def test_a_recording_replays_its_own_cases_and_tells_builds_apart(capsys, tmp_path):
    path = tmp_path / "recording.json"
    status, report = exact(mock(context=64), capsys, "--record", path)
    assert (status, report["load_tokens"]) == (0, 62)
    assert "2048-" in " ".join(report["skipped"])
    recording = json.loads(path.read_text())
    assert recording["version"] == 1
    recording["cases"] = [recording["cases"][3] | {"name": "retired"}]
    path.write_text(json.dumps(recording))

    status, report = exact(mock(), capsys, "--compare", path)
    assert (status, [case["name"] for case in report["cases"]]) == (0, ["retired"])
    status, report = exact(mock(weights=1), capsys, "--compare", path)
    assert (status, comparisons_that_differ(report)) == (1, {"recording"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("{", "not a recording"),
        ('{"version": 2, "cases": "changed"}', "version 2 .* Upgrade"),
        ('{"version": 1, "model": "m", "cases": []}', "not a recording"),
        (
            '{"version": 1, "model": "m", "cases": [{"name": "a", "request": {},'
            ' "output": [{"token": "t", "logprob": 0, "top_logprobs": {}}]}]}',
            "missing required field `prompt`",
        ),
    ],
)
def test_a_bad_recording_is_a_clear_error(content, message, tmp_path, capsys):
    path = tmp_path / "recording.json"
    if content:
        path.write_text(content)
    with pytest.raises(OperatorError, match=message):
        exact(mock(), capsys, "--compare", path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"honours_salt": False, "context": 100}, "cold prompt from its cache"),
        ({"sends_logprobs": False, "context": 64}, "no logprobs"),
        ({"context": 8}, "No case fits"),
    ],
)
def test_a_run_that_would_prove_nothing_is_refused(options, message, capsys):
    with pytest.raises(OperatorError, match=message):
        exact(mock(**options), capsys)
