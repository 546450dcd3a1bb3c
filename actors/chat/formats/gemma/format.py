"""Gemma's record."""

import re

from msgspec.structs import replace

from tf_actor.actors.chat.formats.gemma.grammar import gemma_rules
from tf_actor.actors.chat.formats.gemma.parser import CALL_START, CHANNEL, CHANNEL_END, THOUGHT, gemma_parser
from tf_actor.actors.chat.formats.gemma.template import adapt, mend
from tf_actor.actors.chat.formats.record import ChatFormat, budget_between_markers
from tf_actor.protocol.messages.from_preparer import Markup
from tf_actor.protocol.messages.generation import ThoughtBudget


def _thought_budget(tokens: int, markup: Markup) -> ThoughtBudget | None:
    """A thought may follow a turn's header or some text, and the budget is for all of a reply's thoughts."""
    budget = budget_between_markers(tokens, markup, (CALL_START,), before_end="\n")
    return replace(budget, is_a_message=True) if budget else None


GEMMA4 = ChatFormat(
    name="gemma4",
    shown_call=re.compile(r"<\|tool_call>call:probe\{key:"),
    mend=mend,
    adapt=adapt,
    reply_ends=("<turn|>", "<|tool_response>"),  # After its calls, the model opens their results itself.
    parser=gemma_parser,
    grammar=gemma_rules,
    thought_markers=(CHANNEL + THOUGHT, CHANNEL_END),
    thought_budget=_thought_budget,
)
