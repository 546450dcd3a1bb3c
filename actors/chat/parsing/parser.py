"""Divides a reply into reasoning, content and tool calls as it streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial

from tf_actor.actors.chat.parsing.parts import Part
from tf_actor.actors.chat.parsing.reader import Parse, Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup

Read = Callable[[Reader, Markup], Reading[None]]


def read_thought(reader: Reader, markup: Markup, call_starts: tuple[str, ...] = ()) -> Reading[None]:
    """Reads the thought that may open a reply, and leaves the reader at the answer or at a call inside it.

    `call_starts` are the ways in which a call begins, and a mere mention of its marker does not.
    """
    start, end = markup.thought_markers
    if markup.reasoning != "continued":
        space = yield from reader.space()
        if not (yield from reader.skip(start)) and markup.reasoning == "optional":
            reader.put_back(space)
            return
        yield from reader.space()
    ends = (end, *call_starts) if markup.tool_names else (end,)
    found, space = yield from reader.copy_until_any(ends, partial(reader.emit, "reasoning"), trim=None)
    if found in call_starts:
        reader.is_in_thought = True
        reader.put_back(space + found)
    else:
        yield from reader.space()


class TextParser:
    """Reads a thought and then an answer, whose markers may be tokens or be spelled out."""

    def __init__(
        self,
        read_calls: Read,
        call_markers: tuple[str, ...],
        markup: Markup,
        read_content: Read = lambda reader, _: reader.copy_rest("content"),
        read_thought: Read = read_thought,
    ) -> None:
        """`read_calls` reads the answer where tools are offered, and `read_content` where none are."""
        may_think = markup.reasoning != "none"
        markers = (
            *(markup.thought_markers if may_think else ()),
            *(call_markers if markup.tool_names else ()),
        )
        self.markers = frozenset(map(str.encode, markers))
        """The parser must see these, even on a model where they are special tokens."""
        self._thought = Parse(lambda reader: read_thought(reader, markup)) if may_think else None
        read_answer = read_calls if markup.tool_names else read_content
        self._answer = Parse(lambda reader: read_answer(reader, markup))
        self._reasoning: list[Part] = []

    @property
    def is_done(self) -> bool:
        """It is true before the text ends only where the reply is to end with its first call."""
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
        self._answer.reader.is_in_thought = thought.reader.is_in_thought
        return thought.reader.take_unread()

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        answer = self.take_thought(text, is_last)
        reasoning, self._reasoning = self._reasoning, []
        return reasoning + self._answer.feed(answer, is_last)


class MessageParser(ABC):
    """Reads a reply that special tokens part into messages. What it shares with `TextParser` means the same."""

    delimiters: Mapping[bytes, str]
    """The tokens that go to `mark` instead of `feed`, so that the same characters in other tokens stay text."""
    markers: frozenset[bytes] = frozenset()
    is_done = False
    has_cut_call = False

    @property
    @abstractmethod
    def is_in_answer(self) -> bool: ...

    @property
    @abstractmethod
    def has_answer_open(self) -> bool: ...

    @abstractmethod
    def take_thought(self, text: str, is_last: bool = False) -> str: ...

    @abstractmethod
    def feed(self, text: str, is_last: bool = False) -> list[Part]: ...

    @abstractmethod
    def mark(self, marker: str) -> list[Part]: ...
