"""What a reply divides into."""

from typing import Literal

from msgspec import Struct

from tf_actor.actors.http import limits

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(Struct, frozen=True, gc=False):
    """A `call` holds a tool's whole name, and starts a call. The others hold the next piece of their text."""

    kind: Kind
    text: str


def is_tool_name(name: str) -> bool:
    """It need not be an offered tool's: the client can then answer the call, or correct the model."""
    return 0 < len(name) <= limits.MAX_LABEL_CHARS
