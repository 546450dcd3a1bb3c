"""Rewrites a conversation so that a template with given traits takes it, and loses none of its text."""

from msgspec.structs import replace

from tf_actor.actors.chat.formats.harmony.turns import for_harmony
from tf_actor.actors.chat.formats.mistral import for_mistral
from tf_actor.actors.chat.history.tool_turns import (
    one_call_per_turn,
    stray_results_as_user,
    text_before_calls,
    tools_as_text,
    with_text_as_preamble,
)
from tf_actor.actors.chat.history.turn_order import alternating, system_as_user, with_user_first
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.actors.chat.templates.traits import Traits


def adapted(conversation: Conversation, traits: Traits) -> Conversation:
    format = traits.tool_format if conversation.tools or traits.shows_calls_without_tools else None
    if format is None:
        conversation = tools_as_text(conversation)
    if traits.tool_format == "harmony":
        conversation = for_harmony(conversation)
    turns = _in_accepted_order(_with_calls_accepted(conversation.messages, traits), traits)
    if format in ("llama3", "harmony"):
        turns = one_call_per_turn(turns)
    if format in ("mistral", "mistral_args"):
        turns = for_mistral(turns, traits.keeps_system_after_call)
    return replace(conversation, messages=turns)


def _with_calls_accepted(turns: list[Json], traits: Traits) -> list[Json]:
    if not traits.takes_result_without_call:
        turns = stray_results_as_user(turns)
    if traits.takes_preamble:
        return [*map(with_text_as_preamble, turns)]
    return turns if traits.keeps_text_beside_call else text_before_calls(turns)


def _in_accepted_order(turns: list[Json], traits: Traits) -> list[Json]:
    if not traits.takes_later_system:
        turns = system_as_user(turns, spare_first=traits.takes_system)
    if not traits.takes_any_start:
        turns = with_user_first(turns)
    return turns if traits.takes_any_order else alternating(turns)
