"""What a reply divides into."""

from typing import Literal

from msgspec import Struct

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(Struct, frozen=True, gc=False):
    """A `call` holds a tool's whole name, and starts a call. The others hold the next piece of their text."""

    kind: Kind
    text: str
