"""Reads the kinds of tool call that several formats share. What turns out to be no call stays content."""

from collections.abc import Callable
from functools import partial
from itertools import product

import msgspec

from tf_actor.actors.chat.parsing.parts import is_tool_name
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup


def read_marked_calls(
    markers: tuple[str, ...],
    read_calls: Callable[[Reader, Markup, str], Reading[bool]],
    reader: Reader,
    markup: Markup,
) -> Reading[None]:
    """Reads text in which calls may follow a marker anywhere, also before the end of a thought.

    `read_calls` goes on from the marker, and returns whether it found a call. If it found none, it must emit
    as content the opening that it was given and all that it has read.
    """
    if markup.has_reply_schema and not (yield from reader.comes_any(markers)):
        return (yield from reader.copy_rest("content"))  # A string in the JSON may hold a marker.
    write, has_called = partial(reader.emit, "content"), False
    while True:
        thought_ends = markup.thought_markers[1:] if reader.is_in_thought else ()
        found, space = yield from reader.copy_until_any((*markers, *thought_ends), write, trim=None)
        if not found:
            write("" if has_called else space)
            return
        if found in thought_ends:
            reader.is_in_thought = False
            yield from reader.space()
        elif (yield from read_calls(reader, markup, space + found)):
            has_called = True
            if markup.single_call:
                return


def read_name(reader: Reader, markup: Markup, ends: tuple[str, ...]) -> Reading[str | None]:
    """Reads a tool's name, which one of `ends` must follow. An offered tool's may hold any character."""
    for name, end in product(markup.tool_names, ends):
        if (yield from reader.comes(name + end)):
            yield from reader.skip(name)
            return name
    name = yield from reader.name()
    for end in ends:
        if is_tool_name(name) and (yield from reader.comes(end)):
            return name
    return None


class JsonCall:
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
        """This is asked of a whole object that has not streamed."""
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
