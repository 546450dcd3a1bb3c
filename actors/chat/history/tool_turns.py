"""Rewrites a conversation's tools, calls and results for templates that cannot show them as they come."""

import json
import re
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from tf_actor.actors.chat.content import BREAK, as_text
from tf_actor.actors.chat.history.results import late_result_note
from tf_actor.actors.chat.request import Json, Tool

_BEGUN_TOKEN = re.compile(r'<(?=[\w|/"]*+\s*+\Z)')


def without_calls(turn: Json) -> Json:
    return {name: value for name, value in turn.items() if name != "tool_calls"}


def one_call_per_turn(turns: list[Json]) -> list[Json]:
    """Some templates show one call in a turn, and no id. Each result then comes straight after its call."""
    ordered: list[Json] = []
    unanswered: deque[Json] = deque()
    for turn in turns:
        if turn["role"] != "tool":
            ordered += unanswered
            unanswered = deque(_single_calls(turn))
        elif unanswered:
            ordered += [unanswered.popleft(), turn]
        else:
            ordered.append(turn)
    return [*ordered, *unanswered]


def _single_calls(turn: Json) -> list[Json]:
    if "tool_calls" not in turn:
        return [turn]
    first, *others = turn["tool_calls"]
    bare = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return [turn | {"tool_calls": [first]}, *bare]


def showing_preamble(source: str, calls: re.Pattern[str], shown: str = "message.preamble") -> str:
    """Makes a template's source print the expression `shown` ahead of the calls of a turn that has a preamble."""
    return calls.sub(r"{{- " + shown + r' if message.preamble else "" }}\g<0>', source)


def with_text_as_preamble(turn: Json) -> Json:
    return turn | {"preamble": as_text(turn["content"]), "content": ""} if "tool_calls" in turn else turn


def text_before_calls(turns: list[Json]) -> list[Json]:
    """Some templates drop what the assistant says beside a call."""
    split: list[Json] = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            split += [
                without_calls(turn),
                {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]},
            ]
        else:
            split.append(turn)
    return split


def stray_results_as_user(turns: list[Json]) -> list[Json]:
    """Some templates refuse a result whose call is only in the assistant's text."""
    changed: list[Json] = []
    for turn in turns:
        follows_call = changed and (changed[-1]["role"] == "tool" or "tool_calls" in changed[-1])
        if turn["role"] == "tool" and not follows_call:
            turn = {"role": "user", "content": late_result_note(turn.get("name")) + BREAK + turn["content"]}
        changed.append(turn)
    return changed


def with_arguments_as_objects(turn: Json) -> Json:
    """A template that prints each argument by itself fails on those of a call that was cut short."""

    def changed(function: Json) -> Json:
        if isinstance(arguments := function["arguments"], dict):
            return function
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": {"INVALID_JSON": text}}

    return with_each_function(turn, changed)


def with_each_function(turn: Json, change: Callable[[Json], Json]) -> Json:
    """`change` gets the name and arguments of each call."""
    if "tool_calls" not in turn:
        return turn
    return turn | {
        "tool_calls": [call | {"function": change(call["function"])} for call in turn["tool_calls"]]
    }


def without_begun_token(text: str) -> str:
    """What a template puts straight after it could complete a control token that it begins."""
    return _BEGUN_TOKEN.sub("&lt;", text)


def with_references_described(tool: Tool) -> Tool:
    """Templates that restate a schema show nothing of a reference, and so would hide a nested model's fields."""
    has_reference = '"$ref"' in json.dumps(tool.parameters)
    return replace(tool, description=with_schema_in_description(tool).description) if has_reference else tool


def with_schema_in_description(tool: Tool) -> Tool:
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    about = f"Its arguments follow this JSON schema: {schema}" if tool.parameters else ""
    description = " ".join(filter(None, [tool.description, about]))
    return replace(tool, description=description, parameters={"type": "object", "properties": {}})
