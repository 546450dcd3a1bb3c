"""Times are bounded from below by the mock's sleeps, and only loosely from above: machines are busy."""

import contextlib
import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.mock_server import MockServer, tf_actor
from tf_actor.protocol.errors import OperatorError

QUICK_SPEED = ("--repeat", 1, "--prefill-tokens", 500, "--streams", 1, 4, "--decode-tokens", 16)
QUICK_STALL = ("--prompt-tokens", 1000, "--short-delay", 0.1, "--settle", 0.2)


def slow_prefill(**options) -> MockServer:
    """A pass of QUICK_STALL takes 0.8 s."""
    return MockServer(round_s=0.01, prefill_s_per_token=0.0008, **options)


STALLS = {
    "freezes": ({"stops_on_hang_up": False}, ()),
    "yields": ({"slice_tokens": 50}, ("--skip-alone",)),
    "yields and goes on": ({"slice_tokens": 50, "stops_on_hang_up": False}, ("--skip-alone",)),
}


@pytest.fixture(scope="module")
def stall_figures():
    """The runs mostly sleep, so they run side by side, each against a server of its own."""

    def measure(label):
        behaviour, options = STALLS[label]
        with slow_prefill(**behaviour).serving() as url:
            return tf_actor("bench", "stall", "--url", f"{label}={url}", "--json", *QUICK_STALL, *options)

    with contextlib.redirect_stdout(io.StringIO()) as printed, ThreadPoolExecutor(len(STALLS)) as pool:
        assert set(pool.map(measure, STALLS)) == {0}
    reports = map(json.loads, re.findall(r'(?s)\{\n  "servers".*?\n\}', printed.getvalue()))
    return {server["label"]: server["figures"] for report in reports for server in report["servers"]}


def test_registering_the_commands_imports_nothing_heavy():
    script = (
        "import sys, tf_actor.cli.bench.command, tf_actor.cli.exact.command;"
        "print(*{'aiohttp', 'rich', 'matplotlib', 'numpy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_speed_beside_a_peer_that_packs_its_chunks(capsys):
    server = MockServer(round_s=0.01, prefill_s_per_token=0.0001)
    peer = MockServer(round_s=0.01, prefill_s_per_token=0.0005, tokens_per_chunk=4)
    with server.serving() as url, peer.serving() as peer_url:
        status = tf_actor("bench", "speed", "--url", f"{url}/v1/", "--peer", peer_url, "--json", *QUICK_SPEED)
    prefill, one, four = json.loads(capsys.readouterr().out)["cases"]

    assert status == 0
    assert prefill["server"]["tokens"] == pytest.approx(500, abs=8)
    assert 1000 < prefill["peer"]["tokens_per_s"] <= 2000
    assert prefill["ratio"] == prefill["server"]["tokens_per_s"] / prefill["peer"]["tokens_per_s"]
    assert 40 < one["server"]["tokens_per_s"] < 130
    assert 40 < one["peer"]["tokens_per_s"] < 130
    assert 160 < four["server"]["tokens_per_s"] < 520
    assert four["server"]["tokens"] == 64
    assert len({request["cache_salt"] for request in server.requests}) == len(server.requests)
    assert len({request["prompt"][:80] for request in server.requests}) == len(server.requests)


def test_speed_table_shows_the_servers_text_as_it_is(capsys, monkeypatch):
    monkeypatch.setenv("TF_ACTOR_API_KEY", "secret")
    with MockServer(round_s=0.005, api_key="secret").serving() as url:
        tf_actor("bench", "speed", "--url", url, *QUICK_SPEED)
    printed = capsys.readouterr().out
    assert "decode, 4 streams" in printed
    assert "[/mock]" in printed


def test_stall_sees_a_freeze_and_an_ignored_hang_up(stall_figures):
    figures = stall_figures["freezes"]
    assert figures["longest_gap_ms"] > 780
    assert figures["short_wait_ms"] > 500
    assert figures["rate_kept"] < 0.1
    assert figures["long_alone_s"] > 0.78
    assert figures["cancel_ms"] > 300


def test_stall_sees_a_server_that_yields_and_stops(stall_figures):
    figures = stall_figures["yields"]
    assert 35 < figures["longest_gap_ms"] < 400
    assert figures["short_wait_ms"] < 400
    assert 0.1 < figures["rate_kept"] < 0.7
    assert figures["cancel_ms"] < 300
    assert figures["long_alone_s"] is None


def test_stall_sees_an_ignored_hang_up_between_slices(stall_figures):
    assert stall_figures["yields and goes on"]["cancel_ms"] > 250


def test_stall_puts_several_servers_in_one_table_and_picture(capsys, tmp_path):
    picture = tmp_path / "stall.svg"
    options = (*QUICK_STALL, "--skip-alone", "--skip-cancel", "--long-prompts", 2, "--plot", picture)
    server = MockServer(round_s=0.01, prefill_s_per_token=0.0001)
    with server.serving() as url:
        tf_actor("bench", "stall", "--url", f"gap=50={url}", "--url", f"[/b] $x^$={url}", *options)
    header = next(line for line in capsys.readouterr().out.splitlines() if line.strip())
    assert header.split() == ["gap=50", "[/b]", "$x^$"]
    assert picture.read_text().count("long prompt") == 4
    assert sum(request.get("user", "").startswith("long") for request in server.requests) == 4


def test_stall_fails_if_a_stream_ends_before_the_pass():
    options = (*QUICK_STALL, "--skip-alone", "--stream-tokens", 30)
    with slow_prefill(slice_tokens=50).serving() as url, pytest.raises(OperatorError, match="ended after 30"):
        tf_actor("bench", "stall", "--url", url, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 2048}, "context of 2,048 tokens .* Lower --prompt-tokens"),
        ({"api_key": "secret"}, r"answered 401: Wrong  \[31mkey"),
        ({"failure": "The worker died"}, "mid-reply: The worker died"),
    ],
)
def test_the_operator_is_told_what_went_wrong(options, message):
    with MockServer(**options).serving() as url, pytest.raises(OperatorError, match=message):
        tf_actor("bench", "stall", "--url", url)


def test_a_server_that_has_gone_is_reported():
    with MockServer().serving() as url:
        pass
    with pytest.raises(OperatorError, match="Cannot reach"):
        tf_actor("bench", "speed", "--url", url)


def test_a_plot_without_matplotlib_is_refused_before_the_run(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with MockServer(context=1).serving() as url, pytest.raises(SystemExit):
        tf_actor("bench", "stall", "--url", url, "--plot", "a.png")
    assert "argument --plot: needs matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize("option", [("--plot", "a.txt"), ("--plot", "no/such/a.png"), ("--streams", 0)])
def test_bad_options_are_refused_before_the_run(option, capsys):
    with MockServer(context=1).serving() as url, pytest.raises(SystemExit):
        tf_actor("bench", "stall", "--url", url, *option)
    assert f"argument {option[0]}" in capsys.readouterr().err
