"""DeepSeek's replies: a thought that the prompt opened, content, and calls in DSML.

A call's parameters are tags, and stream as the JSON object that they stand for. Only newlines are trimmed
around a marker, as in DeepSeek's own parser.
"""

from functools import partial

from tf_actor.actors.chat.parsing.calls import read_name
from tf_actor.actors.chat.parsing.parser import TextParser
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.actors.chat.parsing.values import as_json, escaped
from tf_actor.protocol.messages.from_preparer import Markup

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
OPEN = f"<{DSML}"
CLOSE = f"</{DSML}"
_BLOCK_TAGS = ("tool_calls", "calls")


def dsml_parser(markup: Markup) -> TextParser:
    return TextParser(_read_answer, (DSML,), markup, read_content=_read_answer, read_thought=_read_thought)


def _read_thought(reader: Reader, markup: Markup) -> Reading[None]:
    """Leaves the reader at the start of the answer. The model may call without closing its thought."""
    if markup.reasoning != "continued":
        yield from _skip_newlines(reader)
    write = partial(reader.emit, "reasoning")
    _, end = markup.thought_markers
    found, newlines = yield from reader.copy_until_any((end, *_starts_of_calls(markup)), write, "\n")
    if found == end:
        yield from _skip_newlines(reader)
    elif found:
        reader.put_back(newlines + found)
    else:
        write(newlines)


def _read_answer(reader: Reader, markup: Markup) -> Reading[None]:
    write, has_called = partial(reader.emit, "content"), False
    while True:
        found, newlines = yield from reader.copy_until_any(_starts_of_calls(markup), write, "\n")
        if not found:
            write("" if has_called else newlines)
            return
        if (yield from _read_call(reader, markup, newlines + OPEN)):
            if markup.single_call and not reader.has_cut_call:
                return
            has_called = True
            yield from _skip_end_of_block(reader)


def _starts_of_calls(markup: Markup) -> tuple[str, ...]:
    return (OPEN,) if markup.tool_names else ()


def _read_call(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    """If this is no call, the text that opened it and all that was read become content."""
    taken = reader.taken = [opening]
    name = yield from _read_name(reader, markup)
    reader.taken = None
    if name is None:
        reader.emit("content", "".join(taken))
        return False
    reader.emit("call", name)
    if not (yield from _read_parameters(reader)):
        reader.has_cut_call = True
        yield from reader.copy_rest("content")
    return True


def _read_name(reader: Reader, markup: Markup) -> Reading[str | None]:
    tag = yield from _read_tag(reader)
    if tag in _BLOCK_TAGS and (yield from reader.skip(">")):
        yield from reader.space()
        tag = (yield from _read_tag(reader)) if (yield from reader.skip(OPEN)) else ""
    if tag != "invoke" or not (yield from reader.skip(' name="')):
        return None
    name = yield from read_name(reader, markup, ('">',))
    return name if name and (yield from reader.skip('">')) else None


def _read_parameters(reader: Reader) -> Reading[bool]:
    """Reads through the end of the call, and returns whether that came."""
    separator = "{"
    while True:
        found, _ = yield from reader.copy_until_any((OPEN, CLOSE), lambda _: None)
        tag = yield from _read_tag(reader)
        if found == CLOSE and tag in ("invoke", *_BLOCK_TAGS):
            yield from reader.skip(">")
            reader.emit("arguments", "{}" if separator == "{" else "}")
            return True
        if (found, tag) != (OPEN, "parameter") or not (yield from _read_parameter(reader, separator)):
            return False
        separator = ", "


def _read_parameter(reader: Reader, separator: str) -> Reading[bool]:
    key: list[str] = []
    if not (yield from reader.skip(' name="')):
        return False
    found, _ = yield from reader.copy_until_any(('" string="true">', '" string="false">', '">'), key.append)
    if not found:
        return False
    reader.emit("arguments", f'{separator}"{escaped("".join(key))}": ')
    if not (yield from (_copy_string if "true" in found else _copy_json)(reader)):
        return False
    return (yield from _read_tag(reader)) == "parameter" and (yield from reader.skip(">"))


def _copy_string(reader: Reader) -> Reading[bool]:
    reader.emit("arguments", '"')
    found, _ = yield from reader.copy_until_any(
        (CLOSE,), lambda text: reader.emit("arguments", escaped(text))
    )
    reader.emit("arguments", '"' if found else "")
    return bool(found)


def _copy_json(reader: Reader) -> Reading[bool]:
    """Objects and arrays stream. Anything else waits for its end, and becomes a string if it is no JSON."""
    pieces: list[str] = []
    streams = (yield from reader.peek()) in ("{", "[")
    write = partial(reader.emit, "arguments") if streams else pieces.append
    found, _ = yield from reader.copy_until_any((CLOSE,), write)
    if found and not streams:
        reader.emit("arguments", as_json("".join(pieces)))
    return bool(found)


def _read_tag(reader: Reader) -> Reading[str]:
    """V4.1 puts a space before a tag's name, and V4 does not."""
    yield from reader.skip(" ")
    return (yield from reader.word())


def _skip_end_of_block(reader: Reader) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.skip(CLOSE)):
        yield from _read_tag(reader)
        yield from reader.skip(">")
        yield from reader.space()


def _skip_newlines(reader: Reader) -> Reading[None]:
    while (yield from reader.skip("\n")):
        pass
