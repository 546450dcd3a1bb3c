"""Rewrites a conversation's tools, calls and results for templates that cannot show them as they come."""

import json
from itertools import groupby

from msgspec.structs import replace

from tf_actor.actors.gateway.dialects.request import Conversation, Json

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
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group)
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
    others = {name: value for name, value in turn.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def one_call_per_turn(turns: list[Json]) -> list[Json]:
    """Llama 3's template refuses a turn with several calls, although the model makes them."""
    split: list[Json] = []
    for turn in turns:
        split += [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]
    return split


def later_system_as_user(turns: list[Json]) -> list[Json]:
    """For templates that drop or refuse a system turn anywhere but first."""
    return turns[:1] + [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[1:]]
