"""The format of Hermes and Qwen: each call is a JSON object between markers, anywhere in the text."""

import dataclasses
import json
import re
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from tf_actor.actors.chat.content import as_text
from tf_actor.actors.chat.formats.record import ChatFormat, budget_between_markers
from tf_actor.actors.chat.grammars.terms import ReplySpec, call_rules
from tf_actor.actors.chat.grammars.text import json_call, marked_calls, marked_grammar
from tf_actor.actors.chat.history.tool_turns import without_calls
from tf_actor.actors.chat.parsing.calls import JsonCall, read_marked_calls
from tf_actor.actors.chat.parsing.parser import TextParser, read_thought
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.protocol.messages.from_preparer import Markup

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_CALL_STARTS = CALL_START + "\n{", CALL_START + "{"
_INSTRUCTIONS = """These functions are at hand:
<tools>
{tools}
</tools>
Call one like this, once for each call that you need:
<tool_call>
{{"name": "its name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def _tools_as_text(conversation: Conversation) -> Conversation:
    """Writes the tools, calls and results into plain system, assistant and user turns."""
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
    return without_calls(turn) | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_call(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    if is_call := (yield from JsonCall(reader).read(opening)):
        yield from reader.space()
        yield from reader.skip(CALL_END)
    return is_call


def _calls(spec: ReplySpec) -> list[str]:
    first = f'"\\n" call "\\n" {spec.spell(CALL_END)}'
    more = f'"\\n" {spec.spell(CALL_START)} {first}'
    return [*call_rules(spec, json_call), *marked_calls(spec, CALL_START, first, more)]


HERMES = ChatFormat(
    name="hermes",
    shown_call=re.compile(r'<tool_call>\s*\{"name": "probe", "arguments": \{"key"'),
    parser=partial(
        TextParser,
        partial(read_marked_calls, (CALL_START,), _read_call),
        (CALL_START, CALL_END),
        read_thought=partial(read_thought, call_starts=_CALL_STARTS),
    ),
    grammar=partial(marked_grammar, CALL_START, _calls),
    thought_budget=partial(budget_between_markers, call_starts=_CALL_STARTS),
)
HERMES_IN_PLAIN_TURNS = dataclasses.replace(HERMES, adapt=_tools_as_text)
