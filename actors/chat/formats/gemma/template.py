"""Makes Gemma's template show a conversation in full, and a turn as the model wrote it."""

import re
from itertools import zip_longest

from msgspec.structs import replace

from tf_actor.actors.chat.formats.gemma.parser import CALL, CALL_START
from tf_actor.actors.chat.history.tool_turns import (
    showing_preamble,
    with_arguments_as_objects,
    with_references_described,
    without_begun_token,
)
from tf_actor.actors.chat.request import Conversation, Json

_CALLS = re.compile(r"\{%-? for \w+ in [^%]*tool_calls[^%]*%\}(?=\s*(\{%[^%]*%\}\s*)?\{\{-? '<\|tool_call>)")
_CUT_THOUGHTS = re.compile(r"(?<!macro )strip_thinking\(([^()]*)\)")
_HIDDEN_KEYS = re.compile(r"key not in standard_keys")


def mend(source: str) -> str:
    """The template has three faults.

    It puts the text before a call after the call's result, and then ends the turn without starting another. It
    cuts an answer that only mentions the channel's markers. And it hides a parameter whose name is a keyword of
    schemas, such as `description`.
    """
    if CALL_START + CALL not in source:
        return source
    source = _CUT_THOUGHTS.sub(r"(\1 | trim)", _HIDDEN_KEYS.sub(r"\g<0> or value is mapping", source))
    return showing_preamble(source, _CALLS, "message.preamble | trim")


def adapt(conversation: Conversation) -> Conversation:
    pairs = zip_longest(conversation.messages, conversation.messages[1:])
    return replace(
        conversation,
        messages=[_adapt_turn(turn, following) for turn, following in pairs],
        tools=tuple(map(with_references_described, conversation.tools)),
    )


def _adapt_turn(turn: Json, following: Json | None) -> Json:
    if turn["role"] == "tool":  # The template would look its name up by an id, which clients may repeat.
        return {field: value for field, value in turn.items() if field != "tool_call_id"}
    if following and turn["role"] == following["role"] == "assistant":  # It may put nothing between the two.
        turn = turn | {"content": without_begun_token(turn["content"])}
    return with_arguments_as_objects(turn)
