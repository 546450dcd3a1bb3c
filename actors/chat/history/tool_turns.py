"""Rewrites a conversation's tools, calls and results for templates that cannot show them as they come."""

import json
from collections import deque
from itertools import groupby

from msgspec.structs import replace

from tf_actor.actors.chat.content import BREAK, as_text
from tf_actor.actors.chat.history.results import late_result_note
from tf_actor.actors.chat.request import Conversation, Json, Tool

_INSTRUCTIONS = """These functions are at hand:
<tools>
{tools}
</tools>
Call one like this, once for each call that you need:
<tool_call>
{{"name": "its name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def tools_as_text(conversation: Conversation) -> Conversation:
    """In Hermes' format, which the most models have seen, as plain system, assistant and user turns."""
    turns: list[Json] = []
    for is_result, group in groupby(conversation.messages, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{as_text(turn['content'])}\n</tool_response>" for turn in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += map(_calls_as_text, group)
    if conversation.tools:
        listing = "\n".join(_dump(tool.for_template()) for tool in conversation.tools)
        own_prompt = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
        system_prompt = "\n\n".join([*own_prompt, _INSTRUCTIONS.format(tools=listing)])
        turns.insert(0, {"role": "system", "content": system_prompt})
    return replace(conversation, messages=turns, tools=())


def _calls_as_text(turn: Json) -> Json:
    calls = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ())]
    return _without_calls(turn) | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _without_calls(turn: Json) -> Json:
    return {name: value for name, value in turn.items() if name != "tool_calls"}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def one_call_per_turn(turns: list[Json]) -> list[Json]:
    """For templates that show one call in a turn, and no id. Each result then comes straight after its call."""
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


def with_text_as_preamble(turn: Json) -> Json:
    return turn | {"preamble": as_text(turn["content"]), "content": ""} if "tool_calls" in turn else turn


def text_before_calls(turns: list[Json]) -> list[Json]:
    """For templates that drop what the assistant says beside a call."""
    split: list[Json] = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            split += [
                _without_calls(turn),
                {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]},
            ]
        else:
            split.append(turn)
    return split


def stray_results_as_user(turns: list[Json]) -> list[Json]:
    """For templates that refuse a result whose call is only in the assistant's text."""
    changed: list[Json] = []
    for turn in turns:
        follows_call = changed and (changed[-1]["role"] == "tool" or "tool_calls" in changed[-1])
        if turn["role"] == "tool" and not follows_call:
            turn = {"role": "user", "content": late_result_note(turn.get("name")) + BREAK + turn["content"]}
        changed.append(turn)
    return changed


def with_schema_in_description(tool: Tool) -> Tool:
    about = f"Its arguments follow this JSON schema: {_dump(tool.parameters)}" if tool.parameters else ""
    description = " ".join(filter(None, [tool.description, about]))
    return replace(tool, description=description, parameters={"type": "object", "properties": {}})
