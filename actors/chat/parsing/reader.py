"""Reading text that arrives in pieces as if it were all there.

A parser is a generator that yields when it needs more text. It sees the text only through these methods,
which wait until they can tell, so its result cannot depend on where the pieces end.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tf_actor.actors.chat.parsing.parts import Kind, Part

Result = TypeVar("Result")
Reading = Generator[None, None, Result]

_ANYTHING = re.compile(r".*", re.DOTALL)
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_NAME = re.compile(r'[^\s"<>{}\[\]]*')
_INSIDE_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


class Reader:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_complete = False
        """Whether all the text has come."""
        self.has_content = False
        self.has_cut_call = False
        """Whether it ended inside a call's arguments."""
        self.is_in_thought = False
        """While a thought is open around calls, what would be content is reasoning."""
        self.taken: list[str] | None = None
        """While this is a list it gets all that is read, for a parser that may have to give it back."""
        self._text = ""

    def add(self, text: str) -> None:
        self._text += text

    def put_back(self, text: str) -> None:
        self._text = text + self._text

    def take_unread(self) -> str:
        return self._take(len(self._text))

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            kind = "reasoning" if kind == "content" and self.is_in_thought else kind
            self.parts.append(Part(kind, text))
            self.has_content |= kind == "content"

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self.is_complete:
            yield
        return self._text[:1]

    def character(self) -> Reading[str]:
        yield from self.peek()
        return self._take(1)

    def comes(self, literal: str) -> Reading[bool]:
        while len(self._text) < len(literal) and literal.startswith(self._text) and not self.is_complete:
            yield
        return self._text.startswith(literal)

    def comes_any(self, literals: tuple[str, ...]) -> Reading[bool]:
        """Whether one of them follows, after any whitespace. Nothing is read."""
        space, comes = (yield from self.space()), False
        for literal in literals:
            comes = comes or (yield from self.comes(literal))
        self.put_back(space)
        return comes

    def skip(self, literal: str) -> Reading[bool]:
        return (yield from self.comes(literal)) and bool(self._take(len(literal)))

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def word(self) -> Reading[str]:
        return self.run(_SCALAR)

    def name(self) -> Reading[str]:
        """Read a tool's name that no quotes surround."""
        return self.run(_NAME)

    def rest(self) -> Reading[str]:
        return self.run(_ANYTHING)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self._copy_run(characters, pieces.append)
        return "".join(pieces)

    def copy_rest(self, kind: Kind) -> Reading[None]:
        while (yield from self.peek()):
            self.emit(kind, self.take_unread())

    def copy_until_any(
        self, markers: tuple[str, ...], write: Callable[[str], None], trim: str | None = "", space: str = ""
    ) -> Reading[tuple[str, str]]:
        """Returns the first marker to come, if any, and the run of `trim` before it or the end.

        That run is not copied, and None stands for whitespace. A marker may hold another only at its end.
        `space` is whitespace that has been read, and belongs before the text.
        """
        spaces = [space]
        while True:
            length, found = self._first_of(markers)
            text = self._take(length)
            if solid := text.rstrip(trim):
                write("".join(spaces) + solid)
                spaces.clear()
            spaces.append(text[len(solid) :])
            if found or self.is_complete:
                self._take(len(found))
                return found, "".join(spaces)
            yield

    def copy_json(self, write: Callable[[str], None]) -> Reading[bool]:
        """Copies one JSON value, going by its brackets alone, and returns whether it ended."""
        first = yield from self.peek()
        if first == '"':
            return (yield from self._copy_string(write))
        if first not in ("{", "["):
            yield from self._copy_run(_SCALAR, write)
            return bool((yield from self.peek()))
        write(self._take(1))
        return (yield from self.copy_rest_of_json(write))

    def copy_rest_of_json(self, write: Callable[[str], None]) -> Reading[bool]:
        """Copies through the end of the object or list that is open, and returns whether that came."""
        depth = 1
        yield from self._copy_run(_BETWEEN_STRINGS, write)
        while (character := (yield from self.peek())) not in ("", "<"):  # a marker ends a broken value
            if character == '"':
                yield from self._copy_string(write)
            else:
                write(self._take(1))
                depth += 1 if character in "{[" else -1
                if depth == 0:
                    return True
            yield from self._copy_run(_BETWEEN_STRINGS, write)
        return False

    def _copy_string(self, write: Callable[[str], None]) -> Reading[bool]:
        write(self._take(1))
        while True:
            yield from self._copy_run(_INSIDE_STRING, write)
            write(character := self._take(1))
            if character != "\\":
                return bool(character)
            write((yield from self.character()))

    def _copy_run(self, run: re.Pattern[str], write: Callable[[str], None]) -> Reading[None]:
        while (yield from self.peek()):
            match = run.match(self._text)
            write(self._take(match.end() if match else 0))
            if self._text:
                return

    def _first_of(self, markers: tuple[str, ...]) -> tuple[int, str]:
        """Return where the first marker starts and which it is, or else where one may yet start."""
        found = [(start, marker) for marker in markers if (start := self._text.find(marker)) >= 0]
        if found:
            return min(found)
        return min(map(self._length_before_start_of, markers), default=len(self._text)), ""

    def _length_before_start_of(self, marker: str) -> int:
        text = self._text
        starts = () if self.is_complete else range(max(0, len(text) - len(marker) + 1), len(text))
        return next((start for start in starts if marker.startswith(text[start:])), len(text))

    def _take(self, count: int) -> str:
        text, self._text = self._text[:count], self._text[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text


class Parse:
    """A parser at work, with its reader."""

    def __init__(self, read: Callable[[Reader], Reading[None]]) -> None:
        self.reader = Reader()
        self.is_done = False
        self._reading = read(self.reader)

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        reader = self.reader
        reader.add(text)
        reader.is_complete = is_last
        try:
            next(self._reading)
        except StopIteration:
            self.is_done = True
        parts, reader.parts = reader.parts, []
        return parts
