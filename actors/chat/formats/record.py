"""What a chat format declares. Rank 0 imports every format, so none may import a heavy library at its top."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from tf_actor.actors.chat.grammars.terms import ReplySpec
from tf_actor.actors.chat.parsing.parser import MessageParser, TextParser
from tf_actor.actors.chat.request import Conversation, Json, Tool
from tf_actor.protocol.messages.from_preparer import THINK_TAGS, Markup, Reasoning
from tf_actor.protocol.messages.generation import ThoughtBudget


class Template(ABC):
    """Writes one checkpoint's prompts."""

    format: str
    can_reason: bool
    thought_markers: tuple[str, str] = THINK_TAGS
    stop_tokens: Set[int] = frozenset()
    """They end any reply, whatever the checkpoint's files list."""
    end_of_turn: Set[int] = frozenset()
    """They end an answer in a chat."""
    spelled_ends: tuple[str, ...] = ()
    """They end a turn on a model that has no token for that."""

    @abstractmethod
    def render(self, conversation: Conversation) -> str: ...

    @abstractmethod
    def encode(self, conversation: Conversation) -> list[int]: ...

    @abstractmethod
    def reasoning_state(self, conversation: Conversation, tokens: list[int]) -> Reasoning: ...


def budget_between_markers(
    tokens: int, markup: Markup, call_starts: tuple[str, ...] = (), before_end: str = ""
) -> ThoughtBudget | None:
    """A call is never cut, so one that starts in the thought ends the budget."""
    if markup.reasoning == "none":
        return None
    start, end = markup.thought_markers
    ends = (end, *call_starts) if markup.tool_names else (end,)
    written = "" if markup.reasoning == "optional" else start
    return ThoughtBudget(tokens, start, ends, (before_end + end,), written)


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    name: str

    shown_call: re.Pattern[str] | None = None
    """A Jinja template has this format if it shows the sample call of `templates.traits` so."""
    model_type: str | None = None
    """A checkpoint whose config.json says this has `own_template` in place of Jinja."""
    own_template: Callable[[Path, dict[str, int]], Template] | None = None
    """It takes the checkpoint's folder and its added tokens."""

    mend: Callable[[str], str] = lambda source: source
    """It edits a Jinja source before the format is known, so it must leave other formats' sources alone."""
    adapt: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """It runs before the rewrites that the template's traits call for."""
    adapt_calls: Callable[[list[Json], Callable[[str], bool]], list[Json]] = lambda turns, keeps: turns
    """It runs after them, if the template is to show calls. It is given `Traits.keeps`."""
    makes_tags_of_keys: bool = False
    """Whether its templates may print a key of a schema or of a call's arguments between angle brackets."""
    reply_ends: tuple[str, ...] = ()
    """The tokens that end a reply, where those are not what the template puts after an answer."""

    parser: Callable[[Markup], TextParser | MessageParser]
    argument_types: Callable[[Sequence[Tool]], dict[str, dict[str, tuple[str, ...]]]] = lambda tools: {}
    """It fills `Markup.argument_types`, for a parser of calls that do not show their values' types."""
    grammar: Callable[[ReplySpec], list[str]]
    """It writes the rules of a reply that must follow a schema or call a tool, `start` among them."""

    thought_markers: tuple[str, str] = THINK_TAGS
    """Any template that holds the second takes these, even if its calls are another format's. Each is one token,
    but a label may follow the first."""
    thought_budget: Callable[[int, Markup], ThoughtBudget | None] = budget_between_markers
    """It tells the workers how reasoning begins and ends, so that they can close it after that many tokens."""
