"""Gemma's replies. Its calls stream as JSON, and it may open its channel for thoughts more than once."""

from functools import partial

from tf_actor.actors.chat.parsing.calls import read_marked_calls, read_name
from tf_actor.actors.chat.parsing.parser import TextParser, read_thought
from tf_actor.actors.chat.parsing.reader import Reader, Reading
from tf_actor.actors.chat.parsing.values import LooseJson
from tf_actor.protocol.messages.from_preparer import Markup

CHANNEL, THOUGHT, CHANNEL_END = "<|channel>", "thought", "<channel|>"
CALL_START, CALL, CALL_END = "<|tool_call>", "call:", "<tool_call|>"
QUOTE = '<|"|>'
TURN, ROLE = "<|turn>", "model\n"


def gemma_parser(markup: Markup) -> TextParser:
    channel = CHANNEL, CHANNEL_END
    parser = TextParser(
        partial(read_marked_calls, (CALL_START, *channel), _read_from_marker),
        (CALL_START, CALL_END, QUOTE),
        markup,
        read_content=partial(read_marked_calls, channel, _read_from_marker),
        read_thought=_read_thought,
    )
    # It may think even where the prompt says not to.
    parser.markers |= {marker.encode() for marker in channel}
    if markup.reasoning == "optional":
        parser.markers |= {TURN.encode()}
    return parser


def _read_thought(reader: Reader, markup: Markup) -> Reading[None]:
    """After text beside a call, the template ends the turn and leaves it to the model to open the next."""
    yield from reader.skip(TURN + ROLE)
    yield from read_thought(reader, markup, (CALL_START,))


def _read_from_marker(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    """The end of a channel that is not open is dropped."""
    if opening.endswith(CALL_START):
        return (yield from _read_call(reader, markup, opening))
    reader.emit("content", opening.removesuffix(CHANNEL).removesuffix(CHANNEL_END))
    if opening.endswith(CHANNEL):
        reader.is_in_thought = True
        yield from reader.skip(THOUGHT)
        yield from reader.space()
    return False


def _read_call(reader: Reader, markup: Markup, opening: str) -> Reading[bool]:
    taken = reader.taken = [opening]
    yield from reader.space()
    name = (yield from read_name(reader, markup, ("{", CALL_END))) if (yield from reader.skip(CALL)) else None
    reader.taken = None
    if name is None:
        reader.emit("content", "".join(taken))
        return False
    reader.emit("call", name)
    if (yield from reader.skip(CALL_END)):
        reader.emit("arguments", "{}")
    elif (yield from LooseJson(reader, QUOTE, CALL_END).copy()):
        yield from reader.space()
        yield from reader.skip(CALL_END)
    else:  # The client gets what is malformed, and can correct the model.
        found, _ = yield from reader.copy_until_any((CALL_END,), partial(reader.emit, "arguments"))
        reader.has_cut_call = not found
    return True
