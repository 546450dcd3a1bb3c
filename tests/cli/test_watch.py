"""`tf-actor ps --watch`."""

import io

from msgspec.structs import replace
from rich.console import Console

from tests.support.server import run_command
from tf_actor.cli.request_board import request_board
from tf_actor.protocol.messages.to_admin import RequestStatus, Stats

QUEUED = RequestStatus("waiting", "queued", 4000, 0, 0, 0, 0, False, 1.25, max_tokens=200)
STATS = Stats(
    queued=8,
    running=2,
    pages=200,
    pages_in_use=50,
    pages_cached=0,
    evictions=1,
    missed_gaps={"late": 2, "eviction": 1},
    busy_seconds=0,
)


def lines_of(requests, width=100):
    screen = io.StringIO()
    Console(file=screen, width=width, color_system=None).print(request_board(requests, STATS, width))
    return screen.getvalue().splitlines()


def test_a_bar_follows_the_prompt_and_then_the_reply():
    prompt = replace(QUEUED, id="long", state="prefill", prefilled_tokens=3000, cached_tokens=64)
    stream = replace(QUEUED, id="chat", state="decode", prefilled_tokens=4000, generated_tokens=50)
    summary, heading, *rows, rest = lines_of([prompt, stream, QUEUED])

    assert summary == "2 running, 8 queued   KV cache 25%   missed bounds 3   evictions 1"
    assert heading.split() == ["ID", "STATE", "PROGRESS", "PROMPT", "CACHED", "REPLY", "AGE"]
    assert [[word for word in row.split() if "━" not in word] for row in rows] == [
        ["long", "prefill", "3,000/4,000", "64", "0/200", "1.2s"],
        ["chat", "decode", "4,000/4,000", "0", "50/200", "1.2s"],
        ["waiting", "queued", "0/4,000", "0", "0/200", "1.2s"],
    ]
    three_quarters, one_quarter, empty = (row.count("━") for row in rows)
    assert (round(three_quarters / one_quarter), empty) == (3, 0)
    assert rest == "and 7 more"


def test_a_narrow_terminal_shortens_the_id_and_keeps_the_bar():
    request = replace(QUEUED, id="[red]" + "f" * 36, state="prefill", prefilled_tokens=4000)
    [narrow], [wide] = (lines_of([request], width)[2:-1] for width in (80, 120))
    assert narrow.startswith("[red]ffffffffff… ") and narrow.count("━") > 10
    assert wide.split()[0] == request.id


def test_a_pipe_is_refused(tmp_path):
    result = run_command(tmp_path, "ps", "--watch")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--watch needs a terminal" in result.stderr
