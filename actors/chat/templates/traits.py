"""What a chat template accepts, and shows in full. Templates declare none of it, so each is shown some samples."""

import re
from collections.abc import Callable
from functools import cache, cached_property

from tf_actor.actors.chat.formats.record import ChatFormat
from tf_actor.actors.chat.formats.registry import FORMATS
from tf_actor.actors.chat.request import Conversation, Json, Tool
from tf_actor.actors.http.errors import ApiError

_TOOLS = (Tool("probe", "A probe.", {"type": "object", "properties": {"key": {"type": "string"}}}),)
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_TURNS: dict[str, Json] = {
    "system": {"role": "system"},
    "user": {"role": "user"},
    "answer": {"role": "assistant"},
    "call": {"role": "assistant", "tool_calls": [_CALL], "content": ""},
    "text+call": {"role": "assistant", "tool_calls": [_CALL]},
    "result": {"role": "tool", "name": "probe", "tool_call_id": "probecall"},
}


def _sample(kinds: str) -> list[Json]:
    return [{"content": _text(index)} | _TURNS[kind] for index, kind in enumerate(kinds.split())]


def _text(index: int) -> str:
    return f"Sample{index}."


def _shows_call(format: ChatFormat, text: str) -> bool:
    return bool(format.shown_call and format.shown_call.search(text))


class Traits:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render_or_raise = render
        self.format = self._format_of_calls(_TOOLS)
        """A model calls tools in the way that its template shows it earlier calls."""
        self.shows_calls_without_tools = self._format_of_calls(()) is not None
        self._tools = _TOOLS if self.format else ()
        self.keeps = cache(self._keeps)
        """Whether the template shows the text of each turn in a sample such as "system user call result"."""

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether it shows one in its place, and without losing the first."""
        kinds = "system user answer system user"
        return self.keeps(kinds) and _text(3) in self._render(_sample(kinds)).partition(_text(2))[2]

    @cached_property
    def takes_any_start(self) -> bool:
        text = self._render(_sample("call result user"), self._tools)
        takes_call = not self.format or _shows_call(self.format, text)
        return takes_call and self.keeps("answer user")

    @cached_property
    def takes_preamble(self) -> bool:
        """Whether a format's `mend` found the place for one."""
        question, call, result = _sample("user call result")
        calls = call | {"preamble": "Preamble.", "tool_calls": [_CALL, _CALL]}
        return self._render([question, calls, result], self._tools).count("Preamble.") == 1

    @cached_property
    def roles_that_take_parts(self) -> frozenset[str]:
        turns = _sample("system user answer user" + " call result" * bool(self.format))
        return frozenset(role for role in {turn["role"] for turn in turns} if self._takes_parts(role, turns))

    @cached_property
    def takes_thinking_parts(self) -> bool:
        parts = [{"type": "thinking", "thinking": "Thought."}, {"type": "text", "text": "Answer."}]
        text = self._render([*_sample("user"), {"role": "assistant", "content": parts}, *_sample("user")])
        return "Thought." in text and "assistant" in self.roles_that_take_parts

    @cached_property
    def after_answer(self) -> str:
        """What lies between an answer and the next question."""
        text = self._render(_sample("user answer user"))
        return text.partition(_text(1))[2].partition(_text(2))[0]

    def _format_of_calls(self, tools: tuple[Tool, ...]) -> ChatFormat | None:
        text = self._render(_sample("user call result"), tools)
        return next((each for each in FORMATS.values() if _shows_call(each, text)), None)

    def _keeps(self, kinds: str) -> bool:
        turns = _sample(kinds)
        text = self._render(turns, self._tools)
        return all(turn["content"] in text for turn in turns)

    def _takes_parts(self, role: str, turns: list[Json]) -> bool:
        """A template that does not would refuse the list, or print it as it is."""
        parts = [{"type": "text", "text": text} for text in ("First.", "Second.")]
        changed = [
            turn | {"content": parts} if turn["role"] == role and turn["content"] else turn for turn in turns
        ]
        return bool(re.search(r"First\.\s*Second\.", self._render(changed, self._tools)))

    def _render(self, turns: list[Json], tools: tuple[Tool, ...] = ()) -> str:
        """It is empty if the template refuses them."""
        try:
            return self._render_or_raise(Conversation(turns, tools))
        except ApiError:
            return ""
