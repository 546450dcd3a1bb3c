"""Divides a reply into reasoning, content and tool calls as it streams."""

from functools import partial

from tf_actor.actors.chat.formats.deepseek.parser import DSML, read_deepseek_answer, read_deepseek_thought
from tf_actor.actors.chat.parsing.calls import MARKERS, READERS
from tf_actor.actors.chat.parsing.parts import Part
from tf_actor.actors.chat.parsing.reader import Parse, Reader, Reading
from tf_actor.actors.chat.reasoning import read_reasoning
from tf_actor.protocol.messages.from_preparer import Markup


def markers_of(markup: Markup) -> set[bytes]:
    """What the parser must see, even on a model where it is a special token."""
    thought = () if markup.reasoning == "none" else markup.thought_markers
    calls = MARKERS.get(markup.tool_format, ()) if markup.tool_format else ()
    if markup.is_deepseek and markup.tool_names:
        calls = (DSML,)
    return {marker.encode() for marker in (*thought, *calls)}


class MarkupParser:
    def __init__(self, markup: Markup) -> None:
        thought, answer = (
            (read_deepseek_thought, read_deepseek_answer)
            if markup.is_deepseek
            else (read_reasoning, _read_answer)
        )
        self._thought = None if markup.reasoning == "none" else Parse(partial(thought, markup=markup))
        self._answer = Parse(partial(answer, markup=markup))
        self._reasoning: list[Part] = []

    @property
    def is_done(self) -> bool:
        """True before the text ends only where the reply is to end with its first call."""
        return self._answer.is_done

    @property
    def has_cut_call(self) -> bool:
        return self._answer.reader.has_cut_call

    @property
    def is_in_answer(self) -> bool:
        return self._thought is None

    def take_thought(self, text: str, is_last: bool = False) -> str:
        """Reads ahead of `feed`, and returns what is the answer's. That may begin in earlier text."""
        if (thought := self._thought) is None:
            return text
        self._reasoning += thought.feed(text, is_last)
        if not thought.is_done:
            return ""
        self._thought = None
        return thought.reader.take_unread()

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        answer = self.take_thought(text, is_last)
        reasoning, self._reasoning = self._reasoning, []
        return reasoning + self._answer.feed(answer, is_last)


def _read_answer(reader: Reader, markup: Markup) -> Reading[None]:
    return READERS[markup.tool_format](reader, markup) if markup.tool_format else reader.copy_rest("content")
