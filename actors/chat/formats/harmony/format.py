"""Harmony's record."""

import re

from tf_actor.actors.chat.formats.harmony.grammar import harmony_rules
from tf_actor.actors.chat.formats.harmony.parser import (
    CHANNEL,
    END,
    MESSAGE,
    REPLY_ENDS,
    START,
    HarmonyParser,
)
from tf_actor.actors.chat.formats.harmony.template import adapt, mend
from tf_actor.actors.chat.formats.record import ChatFormat
from tf_actor.actors.chat.history.tool_turns import one_call_per_turn
from tf_actor.protocol.messages.from_preparer import Markup
from tf_actor.protocol.messages.generation import ThoughtBudget


def _thought_budget(tokens: int, markup: Markup) -> ThoughtBudget:
    """The closing runs on to the next message's channel, or the model could begin another thought."""
    channels = ("final", "commentary") if markup.tool_names else ("final",)
    return ThoughtBudget(
        tokens,
        opening=f"assistant{CHANNEL}analysis{MESSAGE}",
        ends=(END, START, CHANNEL),
        closings=tuple(f"{END}{START}assistant{CHANNEL}{channel}" for channel in channels),
        written="assistant" if markup.prompt_ending == "new_turn" else "",
        is_a_message=True,
    )


HARMONY = ChatFormat(
    name="harmony",
    shown_call=re.compile(r"to=functions\.probe.*<\|call\|>"),
    mend=mend,
    adapt=adapt,
    adapt_calls=lambda turns, _: one_call_per_turn(turns),
    reply_ends=REPLY_ENDS,
    parser=HarmonyParser,
    grammar=harmony_rules,
    thought_budget=_thought_budget,
)
