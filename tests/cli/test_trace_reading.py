import json

import pytest

from tests.cli.mock_server import shared_length
from tests.cli.traces import CHAT, FAMILY, chat_line, step, sub_agent, write_agent, write_chat
from tf_actor.cli.bench.trace import reading
from tf_actor.cli.bench.trace.reading import read_traces
from tf_actor.protocol.errors import OperatorError


def shared(*turns):
    return shared_length(*([at for passage in turn.passages for at in passage] for turn in turns))


def test_chat_requests_keep_their_times_lengths_and_prefixes(tmp_path):
    [conversation] = read_traces([write_chat(tmp_path / "a.jsonl", CHAT[::-1])])
    first, second, third = conversation.turns
    assert [(turn.wait, turn.prompt_tokens, turn.after) for turn in conversation.turns] == [
        (0, 1100, ()),
        (0.05, 600, ()),
        (0.2, 1600, ()),
    ]
    assert (shared(first, second), shared(first, third)) == (512, 1024)


def test_a_system_prompt_does_not_make_one_conversation_of_all(tmp_path):
    lines = [chat_line(at, 1536, [0, 1, 100 + at % 20]) for at in range(40)]
    conversations = read_traces([write_chat(tmp_path / "a.jsonl", lines)])
    assert [[turn.wait for turn in each.turns] for each in conversations] == [
        [at / 1000, (at + 20) / 1000] for at in range(20)
    ]


def test_sub_agents_run_at_once_and_their_parent_waits_for_both(tmp_path):
    [conversation] = read_traces([write_agent(tmp_path / "a.json", FAMILY)])
    turns = conversation.turns
    assert [(turn.after, turn.wait, turn.prompt_tokens) for turn in turns] == [
        ((), 0, 130),
        ((0,), 0, 64),
        ((1,), 0.125, 128),
        ((0,), 0, 128),
        ((2, 3), 0.25, 200),
    ]
    assert (shared(turns[0], turns[4]), shared(turns[2], turns[3]), shared(turns[0], turns[1])) == (
        128,
        64,
        0,
    )


def test_a_think_time_is_at_most_the_time_since_the_last_request_and_a_minute(tmp_path):
    steps = [
        step(0, 64, [1]),
        step(20, 64, [1], think_time=10),
        step(34, 64, [1], think_time=24, api_time=5),
        step(42, 64, [1]),
        step(9000, 64, [1], think_time=8950),
    ]
    [conversation] = read_traces([write_agent(tmp_path / "a.json", steps)])
    assert [turn.wait for turn in conversation.turns] == [0, 10, 14, 3, 60]


@pytest.mark.parametrize(
    ("scope", "across_files", "with_sub_agent"), [("per_context", 0, 0), ("local", 0, 64), ("global", 64, 64)]
)
def test_ids_mean_the_same_text_only_within_their_scope(tmp_path, scope, across_files, with_sub_agent):
    for name in ("a.json", "b.json"):
        write_agent(tmp_path / name, [step(0, 70, [1]), sub_agent(1, step(0, 70, [1]))], scope)
    (tmp_path / "LICENSE").write_text("Not a trace.")
    a, b = read_traces([str(tmp_path)])
    assert (a.caller, b.caller) == ("a", "b")
    assert (shared(a.turns[0], b.turns[0]), shared(*a.turns)) == (across_files, with_sub_agent)


def test_files_of_one_name_are_different_callers(tmp_path):
    name = write_agent(tmp_path / "a.json", FAMILY)
    assert len({each.caller for each in read_traces([name] * 3)}) == 3


@pytest.mark.parametrize(("write", "content"), [(write_chat, CHAT), (write_agent, FAMILY)])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, write, content):
    path = tmp_path / "a.txt"
    clean = read_traces([write(path, content)])
    path.write_bytes(f"\n{path.read_text()}\n".replace("\n", "\r\n \r\n").encode("utf-8-sig"))
    assert read_traces([str(path)]) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no requests"),
        (b'{"requests": []}', "has no requests"),
        (b"\x1f\x8b\x08", "not UTF-8"),
        (f'{json.dumps(CHAT[0])}\n\n{{"timestamp": 1'.encode(), "line 3: .*truncated"),
        (json.dumps(chat_line(0, -5, [1])).encode(), "line 1: .*input_length"),
        (json.dumps(chat_line(0, 10**12, [1])).encode(), "<= 16777216"),
        (json.dumps(chat_line(0, 64, [1, 2, 3, 4])).encode(), "4 hash_ids for 64 tokens"),
        (b'{"requests": [{"t": 3, "in": 5, "out": 1}]}', "t=3 needs .*hash_ids"),
        (b'{"requests": [{"t": "soon"}]}', r"requests\[0\].t"),
        pytest.param(b'{"t": 0, "requests": [' * 100_000, "not a trace", id="nested"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(OperatorError, match=f"bad.json .*{message}"):
        read_traces([str(tmp_path)])


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(OperatorError, match=r"Cannot read .*gone: No such file"):
        read_traces([str(tmp_path / "gone")])
    with pytest.raises(OperatorError, match=r"has no \.json or \.jsonl file"):
        read_traces([str(tmp_path)])


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_FILE_BYTES", 99), ("MAX_TOTAL_BYTES", 400), ("MAX_TURNS", 5)]
)
def test_too_much_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(reading, limit, value)
    with pytest.raises(OperatorError, match="the limit of"):
        read_traces([write_chat(tmp_path / "a.jsonl", CHAT)] * 2)
