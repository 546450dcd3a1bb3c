"""Harmony, gpt-oss's format: a reply is messages, each a header and a body, parted by special tokens.

Those come through `mark`, so the same characters in ordinary tokens stay text.
"""

import re

from tf_actor.actors.gateway.markup.parts import Kind, Part
from tf_actor.actors.gateway.markup.reader import Reader, Reading
from tf_actor.protocol.from_preparer import Markup

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
REPLY_ENDS = ("<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *REPLY_ENDS)

_RECIPIENT = re.compile(r"\s?to=")
_START_OF_RECIPIENT = re.compile(r"\s?(to?)?")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_HEADER_FIELDS = re.compile(r"(\s*(<\|(start|channel|constrain)\|>\s*\w*|to=[^\s<{]*|to$|json\b))*\s*")


class HarmonyParser:
    def __init__(self, markup: Markup) -> None:
        self.is_done = False
        """Set only where the reply is to end with its first call."""
        self.is_in_header = False
        self.has_cut_call = False
        self._markup = markup
        self._header: list[str] = []
        self._body: Kind | _Arguments | None = "content" if markup.harmony == "open_turn" else None
        self._parts: list[Part] = []
        self._kinds_so_far: set[Kind] = set()
        self._separator = ""

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        if not self.is_done:
            self._add(text)
            if is_last:
                self._end_message()
        parts, self._parts = self._parts, []
        return parts

    def mark(self, marker: str) -> list[Part]:
        if self._body or marker == END or marker in REPLY_ENDS:
            self._end_message()
        if marker in (START, CHANNEL, CONSTRAIN):
            self._header.append(marker)
            self.is_in_header = True
        elif marker == MESSAGE and not self.is_done:
            self._start_body(self._take_header())
        return self.feed("")

    def _add(self, text: str) -> None:
        if isinstance(self._body, _Arguments):
            self._parts += self._body.feed(text)
        elif text and self._body:
            self._parts.append(Part(self._body, self._separator + text))
            self._kinds_so_far.add(self._body)
            self._separator = ""
        elif text:
            self._add_to_header(text)

    def _add_to_header(self, text: str) -> None:
        """Text that begins no header is content: the model left the header out, or runs on past its end."""
        self._header.append(text)
        if self.is_in_header:
            return
        header = "".join(self._header)
        self.is_in_header = bool(_RECIPIENT.match(header))
        if not (self.is_in_header or _START_OF_RECIPIENT.fullmatch(header)):
            self._start_text("")
            self._add(self._take_header())

    def _start_body(self, header: str) -> None:
        if name := _called_tool(header, self._markup.tool_names):
            self._parts.append(Part("call", name))
            self._body = _Arguments()
        else:
            self._start_text(header)

    def _start_text(self, header: str) -> None:
        self._body = kind = "reasoning" if _ANALYSIS.search(header) else "content"
        self._separator = "\n\n" if kind in self._kinds_so_far else ""

    def _end_message(self) -> None:
        if isinstance(self._body, _Arguments):
            self._parts += self._body.feed("", is_last=True)
            self.has_cut_call, self.is_done = self._body.is_cut, self._markup.single_call
        elif self._header:  # cut short, or the model forgot `<|message|>`
            has_fields, header = self.is_in_header, self._take_header()
            self._start_text(header)
            self._add(_HEADER_FIELDS.sub("", header, count=1) if has_fields else header)
        self._body = None

    def _take_header(self) -> str:
        header, self._header, self.is_in_header = "".join(self._header), [], False
        return header


def _called_tool(header: str, tool_names: tuple[str, ...]) -> str | None:
    """The recipient may stand before or after the channel."""
    recipient = header.partition("to=")[2].removeprefix("functions.") + " "
    named = (name for name in tool_names if recipient.startswith((f"{name} ", f"{name}\n", f"{name}<|")))
    return max(named, key=len, default=None)


class _Arguments:
    """The body of a call."""

    def __init__(self) -> None:
        self.is_cut = False
        self._reader = Reader()
        self._reading = self._read(self._reader)

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        reader = self._reader
        reader.add(text)
        reader.is_complete = is_last
        next(self._reading, None)
        parts, reader.parts = reader.parts, []
        return parts

    def _read(self, reader: Reader) -> Reading[None]:
        yield from reader.space()
        first = yield from reader.peek()
        if not first:
            reader.emit("arguments", "{}")
        elif first != "{" or not (yield from reader.copy_json(lambda text: reader.emit("arguments", text))):
            self.is_cut = not (yield from reader.peek())
            yield from reader.copy_rest("arguments")
