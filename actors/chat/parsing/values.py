"""Turns values that a model writes in something like JSON into JSON, as they stream."""

import json
import re
from collections.abc import Callable

import msgspec

from tf_actor.actors.chat.parsing.reader import Reader, Reading

WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
"""Jinja prints these as Python does, so models have learnt both spellings."""

_CLOSERS = {"{": "}", "[": "]"}
_BARE_KEY = re.compile(r"[^:<]*")
_BARE_VALUE = re.compile(r"""[^,:{}\[\]<"']*""")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_HIGH_SURROGATE = re.compile(r"\\ud[89ab]..", re.IGNORECASE)


def escaped(text: str) -> str:
    """Return it as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str:
    """What is no JSON becomes a string."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return f'"{escaped(text)}"'
    return text


class LooseJson:
    """An object or a list whose keys may be bare, and whose strings and words may be Python's."""

    def __init__(self, reader: Reader, raw_quote: str = "", end: str = "") -> None:
        """`raw_quote` surrounds strings that have no escapes, and `end` is the marker that follows the value."""
        self._reader, self._raw_quote = reader, raw_quote
        self._markers = tuple(filter(None, (raw_quote, end)))
        self._closers: list[str] = []
        self._is_first = True

    def copy(self) -> Reading[bool]:
        """Emits it as arguments, and returns whether it ended. If not, the reader stays at what does not fit."""
        fits = yield from self._copy_value()
        while fits and self._closers:
            fits = yield from self._copy_member_or_end()
        return fits

    def _copy_member_or_end(self) -> Reading[bool]:
        reader, is_first = self._reader, self._is_first
        self._is_first = False
        yield from reader.space()
        has_comma = yield from reader.skip(",")
        yield from reader.space()
        if (yield from reader.skip(self._closers[-1])):
            self._write(self._closers.pop())
            return True
        if not (is_first or has_comma):
            return False
        self._write("" if is_first else ", ")
        return (self._closers[-1] == "]" or (yield from self._copy_key())) and (yield from self._copy_value())

    def _copy_key(self) -> Reading[bool]:
        reader = self._reader
        if quote := (yield from self._opening_quote()):
            yield from self._copy_string(quote)
            yield from reader.space()
            has_colon = yield from reader.skip(":")
            self._write(": " if has_colon else "")
            return has_colon
        pieces = [(yield from self._read_bare_key())]
        is_key = pieces[0].count("{") == pieces[0].count("}")  # Otherwise a colon is missing.
        while is_key and (yield from reader.skip(":")):  # A key such as `xml:lang` ends at its last colon.
            pieces.append((yield from reader.run(_BARE_VALUE)))
        reader.put_back(pieces.pop())
        self._write(f'"{escaped(":".join(pieces).rstrip())}": ' if pieces else '"')
        return bool(pieces)

    def _read_bare_key(self) -> Reading[str]:
        """It may hold brackets, as `/users/{id}` and `List<T>` do."""
        reader = self._reader
        pieces = [(yield from reader.run(_BARE_KEY))]
        while not (yield from reader.comes_any(self._markers)) and (yield from reader.skip("<")):
            pieces.append((yield from reader.run(_BARE_KEY)))
        return "<".join(pieces)

    def _copy_value(self) -> Reading[bool]:
        reader = self._reader
        yield from reader.space()
        if (opener := (yield from reader.peek())) in _CLOSERS:
            self._write((yield from reader.character()))
            self._closers.append(_CLOSERS[opener])
            self._is_first = True
            return True
        if quote := (yield from self._opening_quote()):
            return (yield from self._copy_string(quote))
        if word := (yield from reader.run(_BARE_VALUE)).rstrip():
            self._write(WORDS.get(word) or as_json(word))
        return bool(word)

    def _opening_quote(self) -> Reading[str]:
        for quote in filter(None, (self._raw_quote, '"', "'")):
            if (yield from self._reader.skip(quote)):
                return quote
        return ""

    def _copy_string(self, quote: str) -> Reading[bool]:
        self._write('"')
        if quote == self._raw_quote:
            has_ended = bool((yield from self._reader.copy_until_any((quote,), self._write_escaped))[0])
        else:
            has_ended = yield from copy_unescaped(self._reader, quote, self._write_escaped)
        self._write('"' if has_ended else "")
        return has_ended

    def _write(self, text: str) -> None:
        self._reader.emit("arguments", text)

    def _write_escaped(self, text: str) -> None:
        self._write(escaped(text))


def copy_unescaped(reader: Reader, quote: str, write: Callable[[str], None]) -> Reading[bool]:
    """Copies the text of a string that has been opened, and returns whether it ended."""
    while (found := (yield from reader.copy_until_any((quote, "\\"), write))[0]) == "\\":
        write(quote if (yield from reader.skip(quote)) else (yield from _read_escape(reader)))
    return bool(found)


def _read_escape(reader: Reader) -> Reading[str]:
    """Reads on from the backslash. An escape that JSON lacks, as in a regular expression, stays as written."""
    escape = yield from _read_spelling(reader)
    while _HIGH_SURROGATE.fullmatch(escape[-6:]) and (yield from reader.comes("\\u")):
        yield from reader.character()
        escape += yield from _read_spelling(reader)
    try:
        text: str = json.loads(f'"{escape}"')
    except ValueError:
        return escape
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_spelling(reader: Reader) -> Reading[str]:
    spelling = yield from reader.character()
    while spelling.startswith("u") and len(spelling) < 5 and (yield from reader.peek()) in _HEX_DIGITS:
        spelling += yield from reader.character()
    return "\\" + spelling
