import os
import re
import subprocess
import sys

import pytest

from tf_actor.cli import log_relay
from tf_actor.cli.log_relay import Relay

NOTICE = re.compile(r"[\d-]+ [\d:]+ WARNING log dropped_lines=(\d+)")


@pytest.mark.parametrize("is_blocking", [True, False])
def test_each_line_is_written_in_order_or_counted_at_its_place(monkeypatch, is_blocking):
    monkeypatch.setattr(log_relay, "MAX_UNWRITTEN_BYTES", 100_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    relay, total = Relay(writing), 5000
    for number in range(total):
        os.write(relay.inlet, b"%099d\n" % number)
    assert not relay.flush(0)
    expected = gaps = 0
    with os.fdopen(reading) as lines:
        while expected < total:
            if notice := NOTICE.match(line := lines.readline()):
                expected, gaps = expected + int(notice[1]), gaps + 1
            else:
                assert int(line) == expected
                expected += 1
    assert gaps and expected == total


def test_lines_that_a_full_disk_refused_are_counted_once_it_has_room(tmp_path):
    with open("/dev/full", "wb") as full, (tmp_path / "log").open("wb") as log:  # noqa: PTH123
        relay = Relay(os.dup(full.fileno()))
        for text in (b"one\ntwo\n", b"three\n"):
            os.write(relay.inlet, text)
            assert relay.flush(30)
        os.dup2(log.fileno(), relay.outlet)
        os.write(relay.inlet, b"four\n")
        assert relay.flush(30)
    notice, line = (tmp_path / "log").read_text().splitlines()
    assert (NOTICE.fullmatch(notice)[1], line) == ("3", "four")


def program(statements):
    prelude = "import os, sys; from tf_actor.cli.log_relay import *"
    return [sys.executable, "-c", f"{prelude}\nwith relayed_output(): {statements}"]


def test_the_streams_stay_apart_and_their_last_lines_are_written():
    command = program("print('out'); os.system('echo child >&2'); exit_at_once(3)")
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (3, "out\n", "child\n")


def test_neither_a_child_nor_the_exit_waits_for_a_log_that_nobody_reads():
    command = program("sys.exit(os.system('head -c 3000000 /dev/zero') or 'last words')")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.wait(60) == 1


def test_streams_that_were_closed_can_be_written():
    command = program("os.write(1, b'out'); sys.exit(os.system('echo child >&2'))")
    assert subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command], timeout=60).returncode == 0
