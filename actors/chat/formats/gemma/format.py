"""Gemma's record."""

import re
from functools import partial

from tf_actor.actors.chat.formats.gemma.grammar import call_rules
from tf_actor.actors.chat.formats.gemma.parser import CALL_START, CHANNEL, CHANNEL_END, THOUGHT, gemma_parser
from tf_actor.actors.chat.formats.gemma.template import adapt, mend
from tf_actor.actors.chat.formats.record import ChatFormat, budget_between_markers
from tf_actor.actors.chat.grammars.text import marked_grammar

GEMMA4 = ChatFormat(
    name="gemma4",
    shown_call=re.compile(r"<\|tool_call>call:probe\{key:"),
    mend=mend,
    adapt=adapt,
    reply_ends=("<turn|>", "<|tool_response>"),  # After its calls, the model opens their results itself.
    parser=gemma_parser,
    grammar=partial(marked_grammar, CALL_START, call_rules),
    thought_markers=(CHANNEL + THOUGHT, CHANNEL_END),
    thought_budget=partial(budget_between_markers, call_starts=(CALL_START,), before_end="\n"),
)
