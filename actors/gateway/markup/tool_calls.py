"""Tool calls, in each family's format. What turns out to be no call of an offered tool stays content."""

from collections.abc import Callable

import msgspec

from tf_actor.actors.gateway.markup.reader import Reader, Reading
from tf_actor.protocol.from_preparer import Markup, ToolFormat

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"


def _read_hermes(reader: Reader, markup: Markup, space: str) -> Reading[None]:
    """Calls between markers, anywhere in the text. Hermes and Qwen write these."""
    has_called = False
    while True:
        found, space = yield from reader.copy_until(CALL_START, "content", space)
        if not found:
            reader.emit("content", "" if has_called else space)
            return
        if not (yield from _JsonCall(reader, markup).read(space + CALL_START)):
            space = ""
            continue
        has_called = True
        yield from reader.space()
        yield from reader.skip(CALL_END)
        if markup.single_call:
            return
        space = yield from reader.space()


def _read_llama3(reader: Reader, markup: Markup, space: str) -> Reading[None]:
    """A reply that is bare calls, with semicolons or newlines between them."""
    space += yield from reader.space()
    yield from reader.skip(PYTHON_TAG)
    while (yield from _JsonCall(reader, markup).read(space)):
        if markup.single_call:
            return
        space = ""
        yield from reader.space()
        yield from reader.skip(";")
        yield from reader.space()
    yield from reader.copy_rest("content")


def _read_mistral(reader: Reader, markup: Markup, space: str) -> Reading[None]:
    """A marker anywhere in the text, then a list of calls or, from newer models, one call by its name."""
    has_called = False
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
    while (yield from _JsonCall(reader, markup).read(opening)):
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
    for name in markup.tool_names:
        if (yield from reader.skip(name + ARGS)):
            return name
        if (yield from reader.skip(name + CALL_ID)):
            yield from reader.word()
            return name if (yield from reader.skip(ARGS)) else None
    return None


MARKERS: dict[ToolFormat, tuple[str, ...]] = {
    "hermes": (CALL_START, CALL_END),
    "mistral": (TOOL_CALLS,),
    "mistral_args": (TOOL_CALLS, CALL_ID, ARGS),
}
READERS: dict[ToolFormat, Callable[[Reader, Markup, str], Reading[None]]] = {
    "hermes": _read_hermes,
    "llama3": _read_llama3,
    "mistral": _read_mistral,
    "mistral_args": _read_mistral,
}


class _JsonCall:
    """An object with a `name`, and `arguments` or `parameters`. Those stream once the name is known."""

    def __init__(self, reader: Reader, markup: Markup) -> None:
        self._reader, self._tool_names = reader, markup.tool_names
        self._name: str | None = None
        self._has_started = False
        self._has_arguments = False
        self._early_arguments: list[str] = []

    def read(self, opening: str) -> Reading[bool]:
        """If this is no call, the text that opened it and all that was read become content."""
        reader = self._reader
        taken = reader.taken = [opening]
        is_whole = (yield from self._expect("{")) and (yield from self._read_members())
        reader.taken = None
        if is_whole and self._name and not self._has_started:
            self._start()
            reader.emit("arguments", "" if self._has_arguments else "{}")
        if not self._has_started:
            reader.emit("content", "".join(taken))
        return self._has_started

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
            self._name = name if name in self._tool_names else None
            if self._name and self._has_arguments:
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
        if self._name:
            self._start()
        yield from self._reader.space()
        if (yield from self._reader.peek()) == "{":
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
