"""Divides a reply into reasoning, content and tool calls as it streams."""

from tf_actor.actors.gateway.markup.dsml import DSML, read_deepseek_reply
from tf_actor.actors.gateway.markup.parts import Part
from tf_actor.actors.gateway.markup.reader import Reader, Reading
from tf_actor.actors.gateway.markup.reasoning import THINK_END, THINK_START, read_reasoning
from tf_actor.actors.gateway.markup.tool_calls import MARKERS, READERS
from tf_actor.protocol.from_preparer import Markup


def markers_of(markup: Markup) -> set[bytes]:
    """What the parser must see, even on a model where it is a special token."""
    thought = () if markup.reasoning == "none" else (THINK_START, THINK_END)
    calls = MARKERS.get(markup.tool_format, ()) if markup.tool_format else ()
    if markup.is_deepseek and markup.tool_names:
        calls = (DSML,)
    return {marker.encode() for marker in (*thought, *calls)}


class MarkupParser:
    def __init__(self, markup: Markup) -> None:
        self.is_done = False
        """Set before the text ends only where the reply is to end with its first call."""
        self._reader = Reader()
        self._reading = (read_deepseek_reply if markup.is_deepseek else _read_reply)(self._reader, markup)

    @property
    def has_cut_call(self) -> bool:
        return self._reader.has_cut_call

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        reader = self._reader
        reader.add(text)
        reader.is_complete = is_last
        try:
            next(self._reading)
        except StopIteration:
            self.is_done = True
        parts, reader.parts = reader.parts, []
        return parts


def _read_reply(reader: Reader, markup: Markup) -> Reading[None]:
    space = yield from read_reasoning(reader, markup)
    if markup.tool_format:
        yield from READERS[markup.tool_format](reader, markup, space)
    else:
        reader.emit("content", space)
        yield from reader.copy_rest("content")
