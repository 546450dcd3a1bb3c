"""The `<think>` block that may open a reply."""

from tf_actor.actors.gateway.markup.reader import Reader, Reading
from tf_actor.protocol.from_preparer import Markup

THINK_START = "<think>"
THINK_END = "</think>"


def read_reasoning(reader: Reader, markup: Markup) -> Reading[str]:
    """Returns whitespace that it has read, and that belongs to the answer."""
    if markup.reasoning == "none":
        return ""
    space = yield from reader.space()
    if not (yield from reader.skip(THINK_START)) and markup.reasoning == "optional":
        return space
    yield from reader.space()
    yield from reader.copy_until(THINK_END, "reasoning")
    yield from reader.space()
    return ""
