"""Tells the workers how a format's reasoning begins and ends, so that they can close it at its budget."""

from tf_actor.actors.chat.formats.deepseek.parser import OPEN
from tf_actor.actors.chat.formats.harmony.parser import CHANNEL, END, MESSAGE, START
from tf_actor.actors.chat.request import ParsedRequest
from tf_actor.protocol.messages.from_preparer import Markup
from tf_actor.protocol.messages.generation import ThoughtBudget


def has_thought(markup: Markup, may_think: bool) -> bool:
    """Whether the reply can begin with reasoning between `markup.thought_markers`."""
    return may_think if markup.reasoning == "optional" else markup.reasoning != "none"


def thought_budget(request: ParsedRequest, markup: Markup, may_think: bool) -> ThoughtBudget | None:
    if (tokens := request.thinking_budget) is None:
        return None
    if markup.harmony:
        return _in_harmony(tokens, markup)
    if not has_thought(markup, may_think):
        return None
    start, end = markup.thought_markers
    ends = (end, OPEN) if markup.is_deepseek and markup.tool_names else (end,)
    return ThoughtBudget(tokens, start, ends, (end,), written="" if markup.reasoning == "optional" else start)


def _in_harmony(tokens: int, markup: Markup) -> ThoughtBudget:
    """The closing runs on to the next message's channel, or the model could begin another thought."""
    channels = ("final", "commentary") if markup.tool_names else ("final",)
    return ThoughtBudget(
        tokens,
        opening=f"assistant{CHANNEL}analysis{MESSAGE}",
        ends=(END, START, CHANNEL),
        closings=tuple(f"{END}{START}assistant{CHANNEL}{channel}" for channel in channels),
        written="assistant" if markup.harmony == "new_turn" else "",
        is_a_message=True,
    )
