"""A custom tool takes free text, which the model writes as the argument `input` of a function."""

from collections.abc import Iterable, Mapping
from functools import partial

import msgspec

from tf_actor.actors.chat.parsing.parts import Part
from tf_actor.actors.chat.parsing.reader import Parse, Reader, Reading
from tf_actor.actors.chat.parsing.values import copy_unescaped
from tf_actor.protocol.messages.from_preparer import ClientTool


class CustomInputs:
    """Replaces the arguments of each call of a custom tool by that text, as they stream."""

    def __init__(self, tools: Mapping[str, ClientTool]) -> None:
        self._tools = tools
        self._input: Parse | None = None

    def convert(self, parts: Iterable[Part], is_last: bool) -> list[Part]:
        converted: list[Part] = []
        for part in parts:
            if self._input and part.kind == "arguments":
                converted += self._input.feed(part.text)
                continue
            converted += [*self._end_call(), part]
            if part.kind == "call" and (tool := self._tools.get(part.text)) and tool.kind == "custom":
                self._input = Parse(_read_input)
        return converted + self._end_call() if is_last else converted

    def _end_call(self) -> list[Part]:
        ended, self._input = self._input, None
        return ended.feed("", is_last=True) if ended else []


def _read_input(reader: Reader) -> Reading[None]:
    """Arguments of another shape wait for their end."""
    taken = reader.taken = list[str]()
    for expected in "{", '"input"', ":", '"':
        yield from reader.space()
        if not (yield from reader.skip(expected)):
            yield from reader.copy_until_any((), lambda _: None)
            reader.emit("arguments", _likeliest_input("".join(taken)))
            return
    reader.taken = None
    yield from copy_unescaped(reader, '"', partial(reader.emit, "arguments"))


def _likeliest_input(arguments: str) -> str:
    """The model may give its one argument another name, or write the text bare."""
    try:
        fields = msgspec.json.decode(arguments, type=dict[str, object])
    except (msgspec.DecodeError, RecursionError):
        return arguments
    text = next(iter(fields.values()), "") if len(fields) <= 1 else fields.get("input")
    return text if isinstance(text, str) else arguments
