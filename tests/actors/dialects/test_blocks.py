"""Every kind of block, item and tool that the vendors' APIs allow in a history is taken, and its text is shown."""

import base64
import json
import typing
from collections.abc import Iterable, Sequence

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from tests.actors.gateway.conversations import BODIES, TOOLS, prepare, prompt_text, tokens
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.dialects.openai_requests import parse_chat
from tf_actor.protocol.messages.from_preparer import ClientTool

ANSWER = {"role": "assistant", "content": "Hi"}
PDF = base64.b64encode(b"%PDF-1.7 " + bytes(range(256)) * 8).decode()
NOTES = base64.b64encode("\ufeffCafé notes".encode()).decode()
WIDE_NOTES = base64.b64encode("Café notes".encode("utf-16")).decode()
TITLE = "A title that is long and has only the characters that base64 has too"


def examples(shape, name="", depth=0):
    """One value for each member of a union, with all of its fields. A string is its field's name."""
    origin, members = typing.get_origin(shape), typing.get_args(shape)
    if is_typeddict(shape):
        fields = {
            key: examples(each, key, depth + 1) for key, each in get_type_hints(shape).items() if depth < 5
        }
        most = max(map(len, fields.values()), default=1)
        return [
            {key: values[i % len(values)] for key, values in fields.items() if values} for i in range(most)
        ]
    if origin is typing.Literal:
        return [members[0]]
    if origin in (list, Iterable, Sequence):
        return [[value] for value in examples(members[0], name, depth)]
    if origin is dict or shape is object:
        return [{"key": "value"}]
    if members:
        return [value for member in members for value in examples(member, name, depth)]
    return {str: [f"<{name}>"], int: [1], float: [0.5], bool: [False]}.get(shape, [])


def test_every_block_of_anthropics_package_is_taken(preparer):
    blocks = examples(BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    for block in blocks:
        for role in "user", "assistant":
            messages = [*HELLO, {"role": role, "content": [block]}, ANSWER, *HELLO]
            assert "generation" in dir(answer := prepare(preparer, "messages", {"messages": messages})), (
                answer,
                block,
            )
            if '"text": "<text>"' in json.dumps(block):
                assert "<text>" in prompt_text(preparer, "messages", {"messages": messages}), block


def test_every_item_of_openais_package_is_taken(preparer):
    items = examples(ResponseInputItemParam)
    assert len({item["type"] for item in items}) > 30
    for item in items:
        body = {"input": [*HELLO, item, ANSWER, *HELLO]}
        assert "generation" in dir(answer := prepare(preparer, "responses", body)), (answer, item)
        for field in "output", "stdout", "diff", "input":
            if f'"{field}": "<{field}>"' in json.dumps(item):
                assert f"<{field}>" in prompt_text(preparer, "responses", body), item


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "tool_reference", "tool_name": "grep"}, "[The tool `grep` can be called.]"),
        (
            {"type": "document", "title": "A", "source": {"type": "text", "data": "One\nTwo"}},
            "[File: A]\nOne\nTwo",
        ),
        (
            {"type": "document", "source": {"type": "base64", "data": PDF}},
            "[File]\n[Its content cannot be shown.]",
        ),
        (
            {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
            "[An image was here. It cannot be shown.]",
        ),
        (
            {"type": "search_result", "title": "T", "content": [{"type": "text", "text": "Found"}]},
            "[search_result]\ntitle: T\ncontent:\nFound",
        ),
        (
            {"type": "input_file", "filename": "n", "file_data": f"data:text/plain;base64,{NOTES}"},
            "[File: n]\nCafé notes",
        ),
        ({"type": "input_file", "file_url": f"data:text/plain;base64,{NOTES}"}, "[File]\nCafé notes"),
        ({"type": "input_file", "file_data": WIDE_NOTES, "filename": TITLE}, f"[File: {TITLE}]\nCafé notes"),
        ({"type": "file", "file": {"file_data": NOTES}}, "[File]\nCafé notes"),
        (
            {"type": "input_audio", "input_audio": {"data": PDF}},
            "[A recording was here. It cannot be played.]",
        ),
        (
            {"type": "novel", "id": "x", "blob": PDF, "size": 3},
            "[novel]\nblob: [It cannot be shown.]\nsize: 3",
        ),
    ],
)
@pytest.mark.parametrize("dialect", BODIES)
def test_a_tools_result_is_shown_as_text_or_a_note(preparer, dialect, block, shown):
    body = json.loads(json.dumps(BODIES[dialect]).replace('"Warm a"', json.dumps([block])))
    assert f"<tool_response>\n{shown}\n</tool_response>" in prompt_text(preparer, dialect, body)


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def calling(*ids):
    return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": f"tool_{id}"}} for id in ids]}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            [calling("a", "b"), result("b", "B")],
            [calling("a", "b"), result("a", "[This call has no result.]"), result("b", "B")],
        ),
        (
            [calling("a", "b"), result("b", "B"), *HELLO, result("a", "A")],
            [calling("a", "b"), result("a", "A"), result("b", "B"), *HELLO],
        ),
        (
            [calling("a"), calling("b"), result("b", "B"), result("a", "A")],
            [calling("a"), result("a", "A"), calling("b"), result("b", "B")],
        ),
        (
            [calling("a"), *HELLO, calling("b"), result("a", "A")],
            [
                calling("a"),
                *HELLO,
                calling("b"),
                {"role": "user", "content": "[The result of an earlier call of `tool_a`:]\nA"},
            ],
        ),
        (
            [calling("a", "a"), result("a", "A"), result("a", "B")],
            [calling("a", "a"), result("", "A"), result("", "B")],
        ),
        (
            [
                {"role": "assistant", "function_call": {"name": "tool_a"}},
                {"role": "function", "content": "A"},
            ],
            [calling("a"), result("a", "A")],
        ),
        ([{"role": "assistant", "refusal": "No"}], [{"role": "assistant", "content": "No"}]),
    ],
)
def test_histories_that_mean_the_same(preparer, sent, meant):
    first, second = (prompt_text(preparer, "chat", {"messages": HELLO + turns}) for turns in (sent, meant))
    assert first == second


def test_a_failed_call_is_shown_as_one(preparer):
    failed = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}]}
    body = {"messages": [*BODIES["messages"]["messages"][:2], failed]}
    assert "<tool_response>\n[The call failed.]\n" in prompt_text(preparer, "messages", body)


@pytest.mark.parametrize("joint", ["", "\n", "\n\n", None])
def test_the_billing_line_is_dropped_in_every_dialect(preparer, joint):
    texts = "x-anthropic-billing-header: cc_version=2.1.3; cch=9f;", "Be brief."
    content = [{"type": "text", "text": text} for text in texts] if joint is None else joint.join(texts)
    turns = [{"role": "system", "content": content}, *HELLO]
    expected = tokens(preparer, "chat", {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]})
    for dialect in BODIES:
        assert tokens(preparer, dialect, {"messages": turns, "input": turns}) == expected


PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
}
MCP = {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": TOOLS["responses"]}


def test_a_clients_own_kinds_of_tool_are_shown_as_functions(preparer):
    calls = [
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin"},
        {
            "type": "function_call",
            "call_id": "b",
            "namespace": "mcp__sky",
            "name": "weather",
            "arguments": "{}",
        },
    ]
    body = {"input": HELLO + calls, "tools": [PATCH, MCP, {"type": "shell"}, {"type": "web_search"}]}
    options, text = prepare(preparer, "responses", body).options, prompt_text(preparer, "responses", body)
    assert options.markup.tool_names == ("patch", "mcp__sky__weather", "shell")
    assert options.client_tools == {
        "patch": ClientTool("patch", "custom"),
        "mcp__sky__weather": ClientTool("weather", namespace="mcp__sky"),
        "shell": ClientTool("shell", "shell"),
    }
    shown = (
        "start: X",
        "The sky.",
        '"patch", "arguments": {"input": "*** Begin"}',
        '"mcp__sky__weather", "arguments"',
    )
    assert all(piece in text for piece in shown)


@pytest.mark.parametrize(
    ("dialect", "turn"),
    [
        ("responses", {"type": "additional_tools", "role": "developer", "tools": TOOLS["responses"]}),
        ("responses", {"type": "tool_search_output", "call_id": "a", "tools": TOOLS["responses"]}),
        (
            "responses",
            {"type": "configuration_update", "tools": {"add": [{"definition": TOOLS["responses"][0]}]}},
        ),
        (
            "messages",
            {
                "role": "system",
                "content": [{"type": "tool_addition", "tool": {"definition": TOOLS["messages"][0]}}],
            },
        ),
    ],
)
def test_a_history_may_bring_tools(preparer, dialect, turn):
    turns, own = [*HELLO, turn], [{"type": "bash_20250124", "name": "bash"}]
    prepared = prepare(preparer, dialect, {"messages": turns, "input": turns, "tools": own})
    assert prepared.options.markup.tool_names == ("bash", "weather")


def test_a_tool_that_is_found_later_is_defined_in_its_place_so_that_the_cache_holds(preparer):
    search = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "weather"}],
    }
    find, deferred = {"name": "find"}, TOOLS["messages"][0] | {"defer_loading": True}
    later = {
        "messages": {
            "messages": [
                *HELLO,
                {"role": "assistant", "content": [search]},
                {"role": "user", "content": [found]},
            ],
            "tools": [find, deferred],
        },
        "responses": {
            "input": [*HELLO, ANSWER, {"type": "additional_tools", "tools": TOOLS["responses"]}],
            "tools": [find],
        },
    }
    first = prompt_text(preparer, "chat", {"messages": HELLO, "tools": [find]})
    for dialect, body in later.items():
        text = prompt_text(preparer, dialect, body)
        assert text.startswith(first) and text.count("The weather in a city.") == 1
        assert prepare(preparer, dialect, body).options.markup.tool_names == ("find", "weather")
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "in a city" in prompt_text(
        preparer, "messages", {"messages": HELLO, "tools": [hosted, find, deferred]}
    )


def test_a_tools_image_in_a_users_turn_is_not_the_users(preparer):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    moved = {"role": "user", "content": [{"type": "text", "text": "Attached media from tool result:"}, image]}
    body = {"messages": [*HELLO, calling("a"), result("a", "A"), moved]}
    assert "tool result:\n[An image was here." in prompt_text(preparer, "chat", body)


@pytest.mark.parametrize("id", ["", "same"])
def test_results_that_no_id_tells_apart_are_paired_by_their_tools_names(preparer, id):
    calls = {
        "role": "assistant",
        "tool_calls": [call | {"id": id} for call in calling("a", "b")["tool_calls"]],
    }
    sent = [calls, result(id, "B") | {"name": "tool_b"}, result(id, "A") | {"name": "tool_a"}]
    meant = [calling("a", "b"), result("a", "A"), result("b", "B")]
    first, second = (prompt_text(preparer, "chat", {"messages": HELLO + turns}) for turns in (sent, meant))
    assert first == second


def test_only_a_video_in_the_newest_question_is_named():
    question = {"role": "user", "content": ["Look.", {"type": "video_url", "video_url": {"url": "data:,"}}]}
    bodies = (json.dumps({"messages": turns}).encode() for turns in ([question], [question, ANSWER, *HELLO]))
    assert [parse_chat(body, {}).prompt.new_video for body in bodies] == ["messages[0].content[1]", ""]
