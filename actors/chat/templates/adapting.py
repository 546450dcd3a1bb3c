"""Rewrites a conversation so that a template with given traits takes it, and loses none of its text."""

from msgspec.structs import replace

from tf_actor.actors.chat.formats.registry import FALLBACK
from tf_actor.actors.chat.history.tool_turns import (
    stray_results_as_user,
    text_before_calls,
    with_text_as_preamble,
)
from tf_actor.actors.chat.history.turn_order import alternating, system_as_user, with_user_first
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.actors.chat.templates.traits import Traits


def adapted(conversation: Conversation, traits: Traits) -> Conversation:
    format = traits.format
    shows_calls = format and (conversation.tools or traits.shows_calls_without_tools)
    if not shows_calls:
        conversation = FALLBACK.adapt(conversation)
    if format:
        conversation = format.adapt(conversation)
    turns = _in_accepted_order(_with_calls_accepted(conversation.messages, traits), traits)
    if format and shows_calls:
        turns = format.adapt_calls(turns, traits.keeps)
    return replace(conversation, messages=turns)


def _with_calls_accepted(turns: list[Json], traits: Traits) -> list[Json]:
    if not traits.keeps("user answer result"):
        turns = stray_results_as_user(turns)
    if traits.takes_preamble:
        return [*map(with_text_as_preamble, turns)]
    return turns if traits.keeps("user text+call result answer user") else text_before_calls(turns)


def _in_accepted_order(turns: list[Json], traits: Traits) -> list[Json]:
    if not traits.takes_later_system:
        turns = system_as_user(turns, spare_first=traits.keeps("system user"))
    lacks_user = not traits.keeps("system") and all(turn["role"] != "user" for turn in turns)
    if lacks_user or not traits.takes_any_start:
        turns = with_user_first(turns)
    return turns if traits.keeps("user user answer answer user") else alternating(turns)
