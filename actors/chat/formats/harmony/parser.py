"""Reads a reply in Harmony: messages, each a header and a body, parted by special tokens."""

import re

from tf_actor.actors.chat.parsing.parser import MessageParser
from tf_actor.actors.chat.parsing.parts import Kind, Part, is_tool_name
from tf_actor.actors.chat.parsing.reader import Parse, Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
REPLY_ENDS = ("<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *REPLY_ENDS)

_RECIPIENT = re.compile(r"\s?to=")
_RECIPIENT_NAME = re.compile(r"to=([^\s<]*)")
_FUNCTIONS = "functions."
_PEOPLE = ("assistant", "user", "all")
_START_OF_RECIPIENT = re.compile(r"\s?(to?)?")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_HEADER_FIELDS = re.compile(r"(\s*(<\|(start|channel|constrain)\|>\s*\w*|to=[^\s<{]*|to$|json\b))*\s*")


class HarmonyParser(MessageParser):
    delimiters = {marker.encode(): marker for marker in MARKERS}

    def __init__(self, markup: Markup) -> None:
        self.is_in_header = False
        self._markup = markup
        self._header: list[str] = []
        self._body: Kind | Parse | None = "content" if markup.prompt_ending == "open_turn" else None
        self._doubtful_header = ""
        """The header of a message to a tool that is no function waits here until its body shows if it is a call."""
        self._parts: list[Part] = []
        self._kinds_so_far: set[Kind] = set()
        self._separator = ""

    @property
    def is_in_answer(self) -> bool:
        return not (self.is_in_header or self._doubtful_header) and self._body != "reasoning"

    @property
    def has_answer_open(self) -> bool:
        return self._body not in (None, "reasoning")

    def take_thought(self, text: str, is_last: bool = False) -> str:
        """A header is read ahead too."""
        if self.is_in_answer:
            return text
        self._add(text)
        return ""

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        if not self.is_done:
            self._add(text)
            if is_last:
                self._end_message()
        parts, self._parts = self._parts, []
        return parts

    def mark(self, marker: str) -> list[Part]:
        if self._body or self._doubtful_header or marker == END or marker in REPLY_ENDS:
            self._end_message()
        if marker in (START, CHANNEL, CONSTRAIN):
            self._header.append(marker)
            self.is_in_header = True
        elif marker == MESSAGE and not self.is_done:
            self._start_body(self._take_header())
        return self.feed("")

    def _add(self, text: str) -> None:
        if self._doubtful_header and (text := text.lstrip()):
            header, self._doubtful_header = self._doubtful_header, ""
            if text.startswith("{"):
                self._start_call(_recipient(header))
            else:
                self._start_text(header)
        if isinstance(self._body, Parse):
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
        recipient = _recipient(header) if self._markup.tool_names else ""
        if name := _offered_tool(header, self._markup.tool_names):
            self._start_call(name)
        elif not is_tool_name(name := recipient.removeprefix(_FUNCTIONS)) or recipient in _PEOPLE:
            self._start_text(header)
        elif recipient.startswith(_FUNCTIONS):
            self._start_call(name)
        else:
            self._doubtful_header = header

    def _start_call(self, name: str) -> None:
        self._parts.append(Part("call", name))
        self._body = Parse(_read_arguments)

    def _start_text(self, header: str) -> None:
        self._body = kind = "reasoning" if _ANALYSIS.search(header) else "content"
        self._separator = "\n\n" if kind in self._kinds_so_far else ""

    def _end_message(self) -> None:
        if isinstance(self._body, Parse):
            self._parts += self._body.feed("", is_last=True)
            self.has_cut_call, self.is_done = self._body.reader.has_cut_call, self._markup.single_call
        elif self._header:  # cut short, or the model forgot `<|message|>`
            has_fields, header = self.is_in_header, self._take_header()
            self._start_text(header)
            self._add(_HEADER_FIELDS.sub("", header, count=1) if has_fields else header)
        self._body, self._doubtful_header = None, ""

    def _take_header(self) -> str:
        header, self._header, self.is_in_header = "".join(self._header), [], False
        return header


def _recipient(header: str) -> str:
    return match[1] if (match := _RECIPIENT_NAME.search(header)) else ""


def _offered_tool(header: str, tool_names: tuple[str, ...]) -> str | None:
    """The recipient may stand before or after the channel."""
    recipient = header.partition("to=")[2].removeprefix(_FUNCTIONS) + " "
    named = (name for name in tool_names if recipient.startswith((f"{name} ", f"{name}\n", f"{name}<|")))
    return max(named, key=len, default=None)


def _read_arguments(reader: Reader) -> Reading[None]:
    yield from reader.space()
    first = yield from reader.peek()
    if not first:
        reader.emit("arguments", "{}")
    elif first != "{" or not (yield from reader.copy_json(lambda text: reader.emit("arguments", text))):
        reader.has_cut_call = not (yield from reader.peek())
        yield from reader.copy_rest("arguments")
