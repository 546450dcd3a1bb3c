"""Rewrites a conversation into what gpt-oss's template accepts, and shows in full."""

import json
import re
from itertools import groupby

from msgspec.structs import replace

from tf_actor.actors.gateway.dialects.request import Conversation, Json, Tool
from tf_actor.actors.gateway.preparer.tool_turns import later_system_as_user

_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "high": "high", "xhigh": "high", "max": "high"}
_QUOTING = re.compile(r"(?<=message\.content)\s*\|\s*tojson\b")


def with_plain_results(template_source: str) -> str:
    """The template expects objects, and would quote and escape a result that is text. Harmony does not."""
    return _QUOTING.sub("", template_source)


def for_harmony(conversation: Conversation) -> Conversation:
    turns = [*map(_with_thinking, later_system_as_user(conversation.messages))]
    return replace(
        conversation,
        messages=_each_call_before_its_result(turns),
        tools=tuple(map(_printable, conversation.tools)),
        template_options=_with_known_effort(conversation.template_options),
    )


def _with_known_effort(options: Json) -> Json:
    """The model knows three levels, and cannot be told not to think."""
    asked = options.get("reasoning_effort", "none" if options.get("enable_thinking") is False else "medium")
    return options | {"reasoning_effort": _EFFORTS.get(str(asked), "medium")}


def _with_thinking(turn: Json) -> Json:
    """Beside a call the template takes thinking or content, not both, and shows either as analysis."""
    thinking = turn.get("reasoning_content")
    if not thinking:
        return turn
    if "tool_calls" in turn and turn["content"]:
        return turn | {"thinking": f"{thinking}\n\n{turn['content']}", "content": ""}
    return turn | {"thinking": thinking}


def _each_call_before_its_result(turns: list[Json]) -> list[Json]:
    """The template shows only a turn's first call, and names a result after the call before it."""
    ordered: list[Json] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result and ordered and "tool_calls" in ordered[-1]:
            ordered += _paired(_pop_calls(ordered), [*group])
        else:
            ordered += (single for turn in group for single in _single_calls(turn))
    return ordered


def _single_calls(turn: Json) -> list[Json]:
    if "tool_calls" not in turn:
        return [turn]
    first, *others = turn["tool_calls"]
    bare = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return [turn | {"tool_calls": [first]}, *bare]


def _pop_calls(turns: list[Json]) -> list[Json]:
    calls = []
    while turns and "tool_calls" in turns[-1]:
        calls.append(turns.pop())
    return calls[::-1]


def _paired(calls: list[Json], results: list[Json]) -> list[Json]:
    """By id, or by position where the ids do not tell."""
    places = {turn["tool_calls"][0]["id"]: place for place, turn in enumerate(calls)}
    if len(places) < len(calls):
        places = {}
    pairs = [[call] for call in calls]
    for position, result in enumerate(results):
        pairs[places.get(result.get("tool_call_id"), min(position, len(calls) - 1))].append(result)
    return [turn for pair in pairs for turn in pair]


def _printable(tool: Tool) -> Tool:
    """The template adds descriptions and some defaults to strings, and fails on anything else."""
    parameters = tool.parameters
    if parameters and isinstance(properties := parameters.get("properties"), dict):
        printable = {name: _with_text_default(schema) for name, schema in properties.items()}
        parameters = parameters | {"properties": printable}
    return replace(tool, description=tool.description or "", parameters=parameters)


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    is_added = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)} if is_added else schema
