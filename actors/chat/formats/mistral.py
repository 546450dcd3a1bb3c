"""Mistral's formats: after a marker comes a JSON list of calls or, from newer models, one call by its name."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tf_actor.actors.chat.formats.record import ChatFormat, budget_between_markers
from tf_actor.actors.chat.grammars.terms import ReplySpec, call_rules, literal
from tf_actor.actors.chat.grammars.text import json_call, marked_calls, marked_grammar
from tf_actor.actors.chat.history.tool_turns import showing_preamble
from tf_actor.actors.chat.parsing.calls import JsonCall, read_marked_calls, read_name
from tf_actor.actors.chat.parsing.parser import TextParser, read_thought
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.actors.chat.request import Json, Tool
from tf_actor.protocol.messages.from_preparer import Markup

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_PATTERN = "[a-zA-Z0-9]{9}"
_CALLS_IN_JINJA = re.compile(r"""(\{%-? for \w+ in message\.tool_calls %\}\s*)?\{\{-? ["']\[TOOL_CALLS\]""")


def _adapt_calls(turns: list[Json], keeps: Callable[[str], bool]) -> list[Json]:
    turns = [*map(_with_short_ids, turns)]
    if not keeps("system user call result"):
        turns = _system_in_last_question(turns)
    # The tools are listed before every turn that equals the user's last.
    return [turn | {"position": position} for position, turn in enumerate(turns)]


def _with_short_ids(turn: Json) -> Json:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]}
    return (
        turn | {"tool_call_id": _short_id(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn
    )


def _short_id(id: str) -> str:
    """It depends on the id alone, so that a call and its result agree, and the cache holds."""
    return id if re.fullmatch(_ID_PATTERN, id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _system_in_last_question(turns: list[Json]) -> list[Json]:
    """Older templates put it there themselves, but only when a user's turn is last."""
    questions = [position for position, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions or turns[0]["role"] != "system":
        return turns
    last = questions[-1]
    question = turns[last] | {"content": f"{turns[0]['content']}\n\n{turns[last]['content']}"}
    return [*turns[1:last], question, *turns[last + 1 :]]


def _read_calls(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    opening += yield from reader.space()
    read = _read_call_list if (yield from reader.peek()) == "[" else _read_named_call
    return (yield from read(reader, markup, opening))


def _read_call_list(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    yield from reader.skip("[")
    has_called, opening = False, opening + "["
    while (yield from JsonCall(reader).read(opening)):
        has_called, opening = True, ""
        if markup.single_call:
            break
        yield from reader.space()
        if not (yield from reader.skip(",")):
            yield from reader.skip("]")
            break
    return has_called


def _read_named_call(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    taken = reader.taken = [opening]
    name = yield from _read_name(reader, markup)
    yield from reader.space()
    reader.taken = None
    if name is None or (yield from reader.peek()) != "{":
        reader.emit("content", "".join(taken))
        return False
    reader.emit("call", name)
    is_whole = yield from reader.copy_json(lambda text: reader.emit("arguments", text))
    reader.has_cut_call = not is_whole and not (yield from reader.peek())
    return True


def _read_name(reader: Reader, markup: Markup) -> Reading[str | None]:
    """Reads through `[ARGS]`. The model's own id is dropped: each dialect has its form of id."""
    name = yield from read_name(reader, markup, (ARGS, CALL_ID))
    if (yield from reader.skip(CALL_ID)):
        yield from reader.word()
    return name if (yield from reader.skip(ARGS)) else None


def _listed_calls(spec: ReplySpec) -> list[str]:
    """The templates show each call with an id, so the model may write one."""
    rules = call_rules(spec, partial(json_call, rest=f'(/, "id": "{_ID_PATTERN}"/)?'))
    return [*rules, *marked_calls(spec, TOOL_CALLS, '" "? "[" call', '", " call', '"]"')]


def _named_calls(spec: ReplySpec) -> list[str]:
    more = f"{spec.spell(TOOL_CALLS)} call"
    return [*call_rules(spec, _named_call), *marked_calls(spec, TOOL_CALLS, "call", more)]


def _named_call(spec: ReplySpec, tool: Tool, arguments: str) -> str:
    id_marker = spec.spell(CALL_ID)
    id = "" if id_marker == literal(CALL_ID) else f"({id_marker} /{_ID_PATTERN}/)?"
    return f"{literal(tool.name)} {id} {spec.spell(ARGS)} {arguments}"


_parser = partial(
    TextParser,
    partial(read_marked_calls, (TOOL_CALLS,), _read_calls),
    read_thought=partial(read_thought, call_starts=(TOOL_CALLS,)),
)

MISTRAL = ChatFormat(
    name="mistral",
    shown_call=re.compile(r'\[TOOL_CALLS\]\s*\[\{"name": "probe", "arguments": \{"key"'),
    mend=partial(showing_preamble, calls=_CALLS_IN_JINJA),
    adapt_calls=_adapt_calls,
    parser=partial(_parser, (TOOL_CALLS,)),
    grammar=partial(marked_grammar, TOOL_CALLS, _listed_calls),
    thought_markers=("[THINK]", "[/THINK]"),
    thought_budget=partial(budget_between_markers, call_starts=(TOOL_CALLS,)),
)
MISTRAL_ARGS = replace(
    MISTRAL,
    name="mistral_args",
    shown_call=re.compile(r'\[TOOL_CALLS\]probe(\[CALL_ID\]probecall)?\[ARGS\]\{"key"'),
    parser=partial(_parser, (TOOL_CALLS, CALL_ID, ARGS)),
    grammar=partial(marked_grammar, TOOL_CALLS, _named_calls),
)
