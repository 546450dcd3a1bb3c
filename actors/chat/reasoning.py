"""The thought that may open a reply."""

from functools import partial

from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.protocol.messages.from_preparer import Markup


def read_reasoning(reader: Reader, markup: Markup) -> Reading[None]:
    """Leaves the reader at the start of the answer."""
    start, end = markup.thought_markers
    if markup.reasoning != "continued":
        space = yield from reader.space()
        if not (yield from reader.skip(start)) and markup.reasoning == "optional":
            reader.put_back(space)
            return
        yield from reader.space()
    yield from reader.copy_until_any((end,), partial(reader.emit, "reasoning"), trim=None)
    yield from reader.space()
