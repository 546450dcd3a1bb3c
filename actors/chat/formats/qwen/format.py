"""Qwen's record."""

import re
from collections.abc import Sequence
from functools import partial

from tf_actor.actors.chat.formats.qwen.grammar import xml_rules
from tf_actor.actors.chat.formats.qwen.parser import CALL_STARTS, xml_parser
from tf_actor.actors.chat.formats.record import ChatFormat, budget_between_markers
from tf_actor.actors.chat.history.tool_turns import (
    with_arguments_as_objects,
    with_each_function,
    without_begun_token,
)
from tf_actor.actors.chat.request import Json, Tool
from tf_actor.actors.chat.schemas.types import types_of_properties


def _adapt_turn(turn: Json) -> Json:
    """The template puts a `>` after a tool's name."""
    turn = with_arguments_as_objects(turn)
    return with_each_function(turn, lambda call: call | {"name": without_begun_token(call["name"])})


def _argument_types(tools: Sequence[Tool]) -> dict[str, dict[str, tuple[str, ...]]]:
    return {
        tool.name: {
            key: tuple(sorted(types)) for key, types in types_of_properties(tool.parameters or {}).items()
        }
        for tool in tools
    }


QWEN_XML = ChatFormat(
    name="qwen_xml",
    shown_call=re.compile(r"<tool_call>\s*<function=probe>\s*<parameter=key>"),
    adapt_calls=lambda turns, _: [*map(_adapt_turn, turns)],
    makes_tags_of_keys=True,
    parser=xml_parser,
    argument_types=_argument_types,
    grammar=xml_rules,
    thought_budget=partial(budget_between_markers, call_starts=CALL_STARTS, before_end="\n"),
)
