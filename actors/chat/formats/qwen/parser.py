"""Qwen's calls, which stream as the JSON objects that they stand for.

A value has no quotes and no escapes, so the tool's schema gives its type, and a tag ends it only where the call
goes on from there.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from tf_actor.actors.chat.formats.hermes import CALL_END, CALL_START
from tf_actor.actors.chat.parsing.calls import read_marked_calls, read_name
from tf_actor.actors.chat.parsing.parser import TextParser, read_thought
from tf_actor.actors.chat.parsing.reader import Parse, Reader, Reading
from tf_actor.actors.chat.parsing.values import WORDS, LooseJson, as_json, escaped
from tf_actor.actors.chat.schemas.types import ANY_TYPE
from tf_actor.protocol.messages.from_preparer import Markup

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
CALL_STARTS = f"{CALL_START}\n{FUNCTION}", CALL_START + FUNCTION
OPENERS = {"object": "{", "array": "["}
SCALARS = {
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
"""Where a value may also be a string, these texts are not one."""

_AFTER_VALUE = PARAMETER, FUNCTION_END, CALL_END
_KEY = re.compile(r"[^>\n]*")

ArgumentTypes = Mapping[str, tuple[str, ...]]


def xml_parser(markup: Markup) -> TextParser:
    return TextParser(
        partial(read_marked_calls, (CALL_START, FUNCTION), _read_call),
        (CALL_START, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END),
        markup,
        read_thought=partial(read_thought, call_starts=CALL_STARTS),
    )


def types_of_argument(types: ArgumentTypes, key: str) -> frozenset[str]:
    return frozenset(types.get(key) or types.get("") or ANY_TYPE)


def _read_call(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    """Qwen3-Coder may leave out the first marker, and then only an offered tool's name makes a call."""
    is_marked = opening.endswith(CALL_START)
    taken = reader.taken = [opening]
    if is_marked:
        yield from reader.space()
    has_head = not is_marked or (yield from reader.skip(FUNCTION))
    name = (yield from read_name(reader, markup, (">",))) if has_head else None
    reader.taken = None
    if name is None or not (is_marked or name in markup.tool_names):
        reader.emit("content", "".join(taken))
        return False
    reader.emit("call", name)
    reader.has_cut_call = not (yield from _read_parameters(reader, markup.argument_types.get(name, {})))
    return True


def _read_parameters(reader: Reader, types: ArgumentTypes) -> Reading[bool]:
    """Reads through the end of the call, and returns whether that came."""
    separator = "{"
    while (found := (yield from reader.copy_until_any(_AFTER_VALUE, lambda _: None))[0]) == PARAMETER:
        key = yield from reader.run(_KEY)
        yield from reader.skip(">")
        reader.emit("arguments", f'{separator}"{escaped(key)}": ')
        value = Parse(partial(_read_value, types_of_argument(types, key)))
        yield from _copy_text_of_value(reader, types, partial(_feed, value, reader))
        _feed(value, reader, "", is_last=True)
        separator = ", "
    if found:
        reader.emit("arguments", "{}" if separator == "{" else "}")
    if found == FUNCTION_END:
        yield from reader.space()
        yield from reader.skip(CALL_END)
    return bool(found)


def _feed(value: Parse, reader: Reader, text: str, is_last: bool = False) -> None:
    reader.parts += value.feed(text, is_last)


def _copy_text_of_value(reader: Reader, types: ArgumentTypes, write: Callable[[str], None]) -> Reading[None]:
    """Stops at the tag that ends it. The model may forget the value's own."""
    # On a line of its own a value may be JSON, whose strings can hold any tag but no newline.
    inline_end = PARAMETER_END + "\n" if (yield from reader.comes("\n")) else PARAMETER_END
    tags = inline_end, *(f"\n{tag}" for tag in (PARAMETER_END, PARAMETER, FUNCTION_END))
    while found := (yield from reader.copy_until_any(tags, write))[0]:
        tag = found.rstrip("\n")
        reader.put_back(found.removeprefix(tag))
        if (yield from _call_goes_on(reader, tag.lstrip("\n"), types)):
            reader.put_back(tag)
            return
        write(tag)


def _call_goes_on(reader: Reader, tag: str, types: ArgumentTypes) -> Reading[bool]:
    if tag == PARAMETER:
        key = yield from reader.run(_KEY)
        reader.put_back(key)
        return key in types
    space = yield from reader.space()
    is_last = not (yield from reader.peek())
    reader.put_back(space)
    return is_last or (yield from reader.comes_any(_AFTER_VALUE if tag == PARAMETER_END else (CALL_END,)))


def _read_value(types: frozenset[str], reader: Reader) -> Reading[None]:
    """Its reader has only the value's text. One that does not fit its types is kept, for the client to judge."""
    yield from reader.skip("\n")
    if "string" in types:
        yield from _read_string_or_other(types, reader)
    elif (yield from reader.comes_any(tuple(OPENERS.values()))):
        yield from LooseJson(reader).copy()
        yield from reader.space()
        yield from reader.copy_rest("arguments")
    else:
        text = (yield from reader.rest()).strip()
        reader.emit("arguments", WORDS.get(text) or as_json(text))


def _read_string_or_other(types: frozenset[str], reader: Reader) -> Reading[None]:
    """The text is held only while it may still be of another type."""
    if (yield from reader.peek()) in (opener for kind, opener in OPENERS.items() if kind in types):
        text = yield from reader.rest()
        return reader.emit("arguments", as_json(text))
    if scalars := [pattern for kind, pattern in SCALARS.items() if kind in types]:
        word = yield from reader.word()
        if not (yield from reader.peek()) and re.fullmatch("|".join(scalars), word):
            return reader.emit("arguments", WORDS.get(word, word))
        reader.put_back(word)
    reader.emit("arguments", '"')
    yield from reader.copy_until_any((), lambda text: reader.emit("arguments", escaped(text)))
    reader.emit("arguments", '"')
