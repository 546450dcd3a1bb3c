"""Tool calls, in each family's format. What turns out to be no call stays content."""

from collections.abc import Callable
from functools import partial

import msgspec

from tf_actor.actors.chat.parsing.parts import is_tool_name
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup, ToolFormat

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"
_FENCE = "```"


def _read_hermes(reader: Reader, markup: Markup) -> Reading[None]:
    """Calls between markers, anywhere in the text. Hermes and Qwen write these."""
    has_called, space = False, ""
    while True:
        found, space = yield from reader.copy_until(CALL_START, "content", space)
        if not found:
            reader.emit("content", "" if has_called else space)
            return
        if not (yield from _JsonCall(reader).read(space + CALL_START)):
            space = ""
            continue
        has_called = True
        yield from reader.space()
        yield from reader.skip(CALL_END)
        if markup.single_call:
            return
        space = yield from reader.space()


def _read_llama3(reader: Reader, markup: Markup) -> Reading[None]:
    """Bare calls, which may follow text. One in a block of code or in other JSON is only an example."""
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


def _read_mistral(reader: Reader, markup: Markup) -> Reading[None]:
    """A marker anywhere in the text, then a list of calls or, from newer models, one call by its name."""
    has_called, space = False, ""
    while True:
        found, space = yield from reader.copy_until(TOOL_CALLS, "content", space)
        if not found:
            reader.emit("content", "" if has_called else space)
            return
        opening, space = space + TOOL_CALLS + (yield from reader.space()), ""
        read = _read_call_list if (yield from reader.peek()) == "[" else _read_named_call
        if (yield from read(reader, markup, opening)):
            has_called = True
            if markup.single_call:
                return


def _read_call_list(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    yield from reader.skip("[")
    has_called, opening = False, opening + "["
    while (yield from _JsonCall(reader).read(opening)):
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
    """Through `[ARGS]`. The model's own id is dropped: each dialect has its form of id."""
    name = yield from _read_up_to_marker(reader, markup)
    if (yield from reader.skip(CALL_ID)):
        yield from reader.word()
    return name if is_tool_name(name) and (yield from reader.skip(ARGS)) else None


def _read_up_to_marker(reader: Reader, markup: Markup) -> Reading[str]:
    """An offered tool's name may hold any character."""
    for name in markup.tool_names:
        for marker in ARGS, CALL_ID:
            if (yield from reader.comes(name + marker)):
                yield from reader.skip(name)
                return name
    return (yield from reader.name())


MARKERS: dict[ToolFormat, tuple[str, ...]] = {
    "hermes": (CALL_START, CALL_END),
    "mistral": (TOOL_CALLS,),
    "mistral_args": (TOOL_CALLS, CALL_ID, ARGS),
}
READERS: dict[ToolFormat, Callable[[Reader, Markup], Reading[None]]] = {
    "hermes": _read_hermes,
    "llama3": _read_llama3,
    "mistral": _read_mistral,
    "mistral_args": _read_mistral,
}


class _JsonCall:
    """An object with a `name`, and `arguments` or `parameters`. Those stream once the name is known."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._name: str | None = None
        self._has_started = False
        self._is_whole = False
        self._has_arguments = False
        self._arguments_are_object = False
        self._early_arguments: list[str] = []

    def read(self, opening: str) -> Reading[bool]:
        """If this is no call, the text that opened it and all that was read become content."""
        reader = self._reader
        taken = reader.taken = [opening]
        self._is_whole = (yield from self._expect("{")) and (yield from self._read_members())
        reader.taken = None
        if self._is_whole and not self._has_started and self._is_call():
            self._start()
            reader.emit("arguments", "" if self._has_arguments else "{}")
        if not self._has_started:
            reader.emit("content", "".join(taken))
        return self._has_started

    def _may_stream(self) -> bool:
        return self._name is not None

    def _is_call(self) -> bool:
        """Asked of a whole object that has not streamed."""
        return self._name is not None

    def _read_members(self) -> Reading[bool]:
        while (yield from self._read_member()):
            if not (yield from self._expect(",")):
                return (yield from self._expect("}"))
        return False

    def _read_member(self) -> Reading[bool]:
        key = yield from self._read_string()
        if not (yield from self._expect(":")):
            return False
        if key == "name" and self._name is None:
            name = yield from self._read_string()
            self._name = name if name and is_tool_name(name) else None
            if self._has_arguments and self._may_stream():
                self._start()
            return self._name is not None
        if key in ("arguments", "parameters") and not self._has_arguments:
            return (yield from self._read_arguments())
        if key == "type" or self._has_started:
            yield from self._reader.space()
            return (yield from self._reader.copy_json(lambda _: None))
        return False

    def _read_arguments(self) -> Reading[bool]:
        self._has_arguments = True
        if self._may_stream():
            self._start()
        yield from self._reader.space()
        self._arguments_are_object = (yield from self._reader.peek()) == "{"
        if self._arguments_are_object:
            is_whole = yield from self._reader.copy_json(self._write_arguments)
            self._reader.has_cut_call = (
                self._has_started and not is_whole and not (yield from self._reader.peek())
            )
            return is_whole
        self._write_arguments((yield from self._read_string()) or "{}")  # JSON in a string, or null
        return True

    def _write_arguments(self, text: str) -> None:
        if self._has_started:
            self._reader.emit("arguments", text)
        else:
            self._early_arguments.append(text)

    def _start(self) -> None:
        self._has_started = True
        self._reader.emit("call", self._name or "")
        self._reader.emit("arguments", "".join(self._early_arguments))

    def _read_string(self) -> Reading[str | None]:
        pieces: list[str] = []
        yield from self._reader.space()
        yield from self._reader.copy_json(pieces.append)
        try:
            return msgspec.json.decode("".join(pieces), type=str)
        except (msgspec.DecodeError, RecursionError):
            return None

    def _expect(self, punctuation: str) -> Reading[bool]:
        yield from self._reader.space()
        return (yield from self._reader.skip(punctuation))


class _BareCall(_JsonCall):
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
