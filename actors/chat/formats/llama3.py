"""The format of Llama 3: calls are bare JSON objects, which no marker tells from text."""

import re
from functools import partial

from tf_actor.actors.chat.formats.record import ChatFormat
from tf_actor.actors.chat.grammars.terms import ANY_BYTES, ANY_TEXT, ReplySpec, call_rules, literal
from tf_actor.actors.chat.grammars.text import Forms, json_call, text_grammar
from tf_actor.actors.chat.history.tool_turns import one_call_per_turn
from tf_actor.actors.chat.parsing.calls import JsonCall
from tf_actor.actors.chat.parsing.parser import TextParser
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup

PYTHON_TAG = "<|python_tag|>"
_FENCE = "```"
_CUT = '{"name": "'


def _read_answer(reader: Reader, markup: Markup) -> Reading[None]:
    """Calls may follow text. One in a block of code or in other JSON is only an example."""
    write, has_called = partial(reader.emit, "content"), False
    space = yield from reader.space()
    if (yield from reader.peek()) == "[":
        write(space)
        space = ""
        yield from reader.copy_json(write)
    while True:
        found, space = yield from reader.copy_until_any(("{", PYTHON_TAG, _FENCE), write, None, space)
        if not found:
            write("" if has_called else space)
            return
        if found == _FENCE:
            write(space + found)
            write((yield from reader.copy_until_any((_FENCE,), write))[0])
        elif (yield from _read_bare_call(reader, markup, space, found)):
            if markup.single_call:
                return
            has_called = True
            yield from reader.space()
            yield from reader.skip(";")
            yield from reader.space()
        space = ""


def _read_bare_call(reader: Reader, markup: Markup, space: str, found: str) -> Reading[bool]:
    """If this is no call, what was found becomes content."""
    if found == PYTHON_TAG:
        space += found + (yield from reader.space())
        if not (yield from reader.skip("{")):
            reader.emit("content", space)
            return False
    brace = "{" + (yield from reader.space())
    if (yield from reader.peek()) != '"':
        reader.emit("content", space + brace)
        return False
    reader.put_back(brace)
    return (yield from _BareCall(reader, markup).read(space))


class _BareCall(JsonCall):
    """No marker tells it from other JSON, so that of a tool that was not offered must have a call's whole shape."""

    def __init__(self, reader: Reader, markup: Markup) -> None:
        super().__init__(reader)
        self._markup = markup

    def read(self, opening: str) -> Reading[bool]:
        """If this is no call, the rest of the object is content too, so that no call is found inside it."""
        if not ((yield from super().read(opening)) or self._is_whole):
            yield from self._reader.copy_rest_of_json(partial(self._reader.emit, "content"))
        return self._has_started

    def _may_stream(self) -> bool:
        return self._name in self._markup.tool_names

    def _is_call(self) -> bool:
        if self._may_stream():
            return not self._reader.has_content  # a sentence may mention a tool so
        return self._name is not None and self._arguments_are_object and not self._markup.has_reply_schema


def _calls(spec: ReplySpec) -> list[str]:
    rules = call_rules(spec, partial(json_call, key="parameters"))
    return [*rules, f"calls: call {_further_calls(spec.markup)}"]


def _text_and_calls(spec: ReplySpec) -> Forms:
    """The lexer never goes back, so the text is cut after each `{"name": "`.

    From there it goes on as a call, or as text that cannot be taken for one.
    """
    tools, markup = spec.request.callable_tools, spec.markup
    heads = [literal(f'{_after_quote(tool.name)}, "parameters": ') for tool in tools]
    calls = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    offered = " | ".join(literal(_after_quote(name)) for name in markup.tool_names)
    return "text_and_calls", [
        "text_and_calls: TEXT | TO_CUT NEXT_TO_CUT* (LAST_TEXT | calls_from_cut)",
        f'calls_from_cut: ({calls}) "}}" {_further_calls(markup)}',
        r"KIND: /\x22type\x22\s*:\s*\x22[^\x22]*\x22\s*,\s*/",
        r"ARGUMENTS: /\x22(arguments|parameters)\x22/",
        rf"CALLED_NAME: {offered} | /[^\x22]*\x22\s*,\s*/ KIND? ARGUMENTS",
        r"CALL_START: /\{\s*/ KIND? (/\x22name\x22\s*:\s*\x22/ CALLED_NAME | ARGUMENTS)",
        f"BYTES: {ANY_BYTES}",
        f"TEXT: {ANY_TEXT} & ~(BYTES ({literal(_CUT)} | CALL_START) BYTES)",
        f"TO_CUT: TEXT {literal(_CUT)}",
        "NEXT_TO_CUT: TO_CUT & ~(CALLED_NAME BYTES)",
        "LAST_TEXT: TEXT & ~(CALLED_NAME BYTES)",
    ]


def _further_calls(markup: Markup) -> str:
    return "" if markup.single_call else '("; " call)*'


def _after_quote(name: str) -> str:
    return literal(name)[1:]


LLAMA3 = ChatFormat(
    name="llama3",
    shown_call=re.compile(r'\{"name": "probe", "parameters": \{"key"'),
    adapt_calls=lambda turns, _: one_call_per_turn(turns),
    parser=partial(TextParser, _read_answer, ()),
    grammar=partial(text_grammar, _calls, _text_and_calls),
)
