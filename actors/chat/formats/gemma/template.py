"""Changes Gemma's prompts only where its template would lose text, make a token of text, or fail."""

import re

from msgspec.structs import replace

from tf_actor.actors.chat.content import BREAK
from tf_actor.actors.chat.formats.gemma.parser import CALL, CALL_START
from tf_actor.actors.chat.history.tool_turns import (
    with_arguments_as_objects,
    with_references_described,
    without_begun_token,
)
from tf_actor.actors.chat.request import Conversation, Json

_CUT_THOUGHTS = re.compile(r"(?<!macro )strip_thinking\(([^()]*)\)")
_HIDDEN_KEYS = re.compile(r"key not in standard_keys")
_REST_OF_TOKEN = re.compile(r'[\w|"]*>')
_LONGEST_TOKEN = 64


def mend(source: str) -> str:
    """The template cuts an answer that only mentions the channel's markers.

    It also hides a parameter whose name is a keyword of schemas, such as `description`.
    """
    if CALL_START + CALL not in source:
        return source
    return _CUT_THOUGHTS.sub(r"(\1 | trim)", _HIDDEN_KEYS.sub(r"\g<0> or value is mapping", source))


def adapt(conversation: Conversation) -> Conversation:
    return replace(
        conversation,
        messages=_without_joined_tokens([*map(_adapt_turn, conversation.messages)]),
        tools=tuple(map(with_references_described, conversation.tools)),
    )


def _adapt_turn(turn: Json) -> Json:
    if turn["role"] == "tool":  # The template would look its name up by an id, which clients may repeat.
        return {field: value for field, value in turn.items() if field != "tool_call_id"}
    return with_arguments_as_objects(turn)


def _without_joined_tokens(turns: list[Json]) -> list[Json]:
    """Later versions of the template put nothing between the assistant's texts, even across a call's results."""
    changed, following = [], ""
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            joined = "".join(map(str.strip, turn["content"].split(BREAK)))
            if _REST_OF_TOKEN.match(following) and (escaped := without_begun_token(joined)) != joined:
                turn = turn | {"content": escaped}
            following = (joined + following)[:_LONGEST_TOKEN]
        elif turn["role"] != "tool":
            following = ""
        changed.append(turn)
    return changed[::-1]
