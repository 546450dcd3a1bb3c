"""Calls of custom, namespaced and built-in tools, as the openai package reads them."""

import json
import random

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tf_actor.actors.chat.parsing.custom_input import CustomInputs
from tf_actor.actors.chat.parsing.parts import Part
from tf_actor.actors.chat.transcript import Transcript, Usage
from tf_actor.actors.dialects.anthropic_replies import MessagesReply
from tf_actor.actors.dialects.openai_replies import ChatReply
from tf_actor.actors.dialects.responses_replies import ResponsesReply
from tf_actor.protocol.messages.from_preparer import ClientTool, Markup, Prepared, ReplyOptions, Vocabulary
from tf_actor.protocol.messages.generation import Generation, SampledToken, Sampling

TOOLS = {
    "docs__find": ClientTool("find", namespace="docs"),
    "docs__edit": ClientTool("edit", "custom", "docs"),
    "patch": ClientTool("patch", "custom"),
    **{kind: ClientTool(kind, kind) for kind in ("apply_patch", "shell", "local_shell", "tool_search")},
}
OPTIONS = ReplyOptions(markup=Markup("none", "hermes", tuple(TOOLS)), client_tools=TOOLS)
EOS = 256
BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], frozenset())
EVENTS = TypeAdapter(list[ResponseStreamEvent])
PATCH = '*** Begin Patch\n+print("é 😀 \\d")\n*** End Patch'
OPERATION = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}


def call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def both_ways(reply_format, text, options=OPTIONS):
    """The events of the stream, and the whole reply."""
    streamed, whole = (reply_format("id", "model", options, BYTES) for _ in range(2))
    transcript = Transcript(
        Prepared(Generation("id", b"", 1, 999, Sampling(stop_tokens=(EOS,)), b""), options), BYTES
    )
    stream, usage = streamed.stream_start(), Usage(1, 0, 1)
    for token in *text.encode(), EOS:
        step = transcript.add(SampledToken(token, 0.0))
        stream += streamed.stream_step(step)
        whole.collect(step)
        if step.ending:
            break
    lines = (stream + streamed.stream_end(usage)).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return events, json.loads(b"".join(whole.whole(usage)))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("docs__find", {}, {"type": "function_call", "name": "find", "namespace": "docs", "arguments": "{}"}),
        ("unoffered", {}, {"type": "function_call", "name": "unoffered", "arguments": "{}"}),
        ("patch", {"input": PATCH}, {"type": "custom_tool_call", "name": "patch", "input": PATCH}),
        (
            "docs__edit",
            {"input": "a"},
            {"type": "custom_tool_call", "name": "edit", "namespace": "docs", "input": "a"},
        ),
        ("apply_patch", OPERATION, {"type": "apply_patch_call", "operation": OPERATION}),
        (
            "shell",
            {"commands": ["ls"], "timeout_ms": 5},
            {
                "type": "shell_call",
                "action": {"commands": ["ls"], "timeout_ms": 5, "max_output_length": None},
                "environment": None,
            },
        ),
        (
            "local_shell",
            {"command": ["ls"]},
            {
                "type": "local_shell_call",
                "action": {"type": "exec", "command": ["ls"], "env": {}}
                | dict.fromkeys(["timeout_ms", "user", "working_directory"]),
            },
        ),
        (
            "tool_search",
            {"query": "a"},
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "a"}},
        ),
        ("shell", {"cmd": "ls"}, {"type": "function_call", "name": "shell", "arguments": '{"cmd": "ls"}'}),
    ],
)
def test_a_call_comes_back_as_its_tools_item(name, arguments, expected):
    events, whole = both_ways(ResponsesReply, f"Well.{call(name, arguments) * 2}")
    EVENTS.validate_python(events)
    Response.model_validate(whole)
    added, done = (
        [event["item"] for event in events if event["type"] == f"response.output_item.{phase}"]
        for phase in ("added", "done")
    )
    assert done == events[-1]["response"]["output"] == whole["output"]
    assert [(item["id"], item["type"]) for item in added] == [(item["id"], item["type"]) for item in done]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    _, first, second = done
    assert first["call_id"] != second["call_id"]
    assert first == expected | {"id": first["id"], "call_id": first["call_id"], "status": "completed"}


def test_a_custom_tools_input_streams_as_text():
    events, whole = both_ways(ResponsesReply, call("patch", {"input": PATCH}))
    *deltas, done = [event for event in events if event.get("item_id") == whole["output"][0]["id"]]
    assert {event["type"] for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert [event["delta"] for event in deltas] == list(PATCH)
    assert (done["type"], done["input"]) == ("response.custom_tool_call_input.done", PATCH)


@pytest.mark.parametrize(
    ("name", "arguments"), [("patch", {"input": "rm a/b"}), ("shell", {"commands": ["rm a/b"]})]
)
def test_a_cut_call_is_never_completed(name, arguments):
    events, whole = both_ways(ResponsesReply, call(name, arguments).partition("/b")[0])
    EVENTS.validate_python(events)
    assert (events[-1]["type"], whole["output"][0]["status"]) == ("response.incomplete", "incomplete")


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_chat_tells_custom_calls_from_functions():
    events, whole = both_ways(ChatReply, call("patch", {"input": PATCH}) + call("other", {"input": "a"}))
    [choice] = ChatCompletion.model_validate(whole).choices
    custom, function = choice.message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "patch", PATCH)
    assert (function.function.arguments, choice.finish_reason) == ('{"input": "a"}', "tool_calls")
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.construct(**event))
    custom, function = state.current_completion_snapshot.choices[0].message.tool_calls
    assert (custom.type, custom.custom) == ("custom", {"name": "patch", "input": PATCH})
    assert function.function.arguments == '{"input": "a"}'


def test_a_whole_call_is_to_be_run_though_a_stop_string_follows_it():
    text, options = call("f", {}), replace(OPTIONS, stop_strings=("</tool_call>",))
    [choice] = both_ways(ChatReply, text, options)[1]["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("tool_calls", "</tool_call>")
    message = both_ways(MessagesReply, text, options)[1]
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)


@pytest.mark.parametrize(("arguments", "expected"), [("{a: 1}}", {"INVALID_JSON": "{a: 1}"}), ('{"a', {})])
def test_messages_never_run_malformed_arguments_as_none(arguments, expected):
    message = both_ways(MessagesReply, '<tool_call>{"name": "f", "arguments": ' + arguments)[1]
    assert message["content"][0]["input"] == expected
    assert message["stop_reason"] == ("tool_use" if expected else "max_tokens")


def input_of(pieces):
    inputs = CustomInputs(TOOLS)
    inputs.convert([Part("call", "patch")], is_last=False)
    parts = [part for piece in pieces for part in inputs.convert([Part("arguments", piece)], is_last=False)]
    return "".join(part.text for part in [*parts, *inputs.convert([], is_last=True)])


def test_any_input_is_read_as_json_reads_it():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('au"\\/\n\t\0}é😀', k=rng.randint(0, 10)))
        written = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert input_of([written]) == input_of(written) == text


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"input": "a\n\\d \\u12"}', "a\n\\d \\u12"),
        ('{"input": "\\ud83d \\ude00"}', "\ufffd \ufffd"),
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ("{}", ""),
        ('{"input": [1]}', '{"input": [1]}'),
        (PATCH, PATCH),
    ],
)
def test_input_that_is_written_loosely_is_kept(written, expected):
    assert input_of([written]) == input_of(written) == expected
