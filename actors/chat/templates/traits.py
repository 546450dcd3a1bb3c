"""What a chat template accepts, and shows in full. Templates declare none of it, so each is shown some samples."""

import re
from collections.abc import Callable
from functools import cached_property

from tf_actor.actors.chat.request import Conversation, Json, Tool
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.messages.from_preparer import ToolFormat

_CALL_OF_FORMAT: dict[ToolFormat, re.Pattern[str]] = {
    "hermes": re.compile(r'<tool_call>\s*\{"name": "probe", "arguments": \{"key"'),
    "llama3": re.compile(r'\{"name": "probe", "parameters": \{"key"'),
    "harmony": re.compile(r"to=functions\.probe.*<\|call\|>"),
    "mistral": re.compile(r'\[TOOL_CALLS\]\s*\[\{"name": "probe", "arguments": \{"key"'),
    "mistral_args": re.compile(r'\[TOOL_CALLS\]probe(\[CALL_ID\]probecall)?\[ARGS\]\{"key"'),
}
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


class Traits:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render_or_raise = render
        self.tool_format = self._format_of_calls(_TOOLS)
        """A model calls tools in the way that its template shows it earlier calls."""
        self.shows_calls_without_tools = self._format_of_calls(()) is not None
        self._tools = _TOOLS if self.tool_format else ()

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps("system user")

    @cached_property
    def keeps_system_after_call(self) -> bool:
        return self._keeps("system user call result")

    @cached_property
    def takes_later_system(self) -> bool:
        """In its place, and without losing the first."""
        kinds = "system user answer system user"
        return self._keeps(kinds) and _text(3) in self._render(_sample(kinds)).partition(_text(2))[2]

    @cached_property
    def takes_any_order(self) -> bool:
        return self._keeps("user user answer answer user")

    @cached_property
    def takes_any_start(self) -> bool:
        text = self._render(_sample("call result user"), self._tools)
        takes_call = not self.tool_format or bool(_CALL_OF_FORMAT[self.tool_format].search(text))
        return takes_call and self._keeps("answer user") and self._keeps("system")

    @cached_property
    def keeps_text_beside_call(self) -> bool:
        return self._keeps("user text+call result answer user")

    @cached_property
    def takes_preamble(self) -> bool:
        """Whether `template_source` found the place for one."""
        question, call, result = _sample("user call result")
        calls = call | {"preamble": "Preamble.", "tool_calls": [_CALL, _CALL]}
        return self._render([question, calls, result], self._tools).count("Preamble.") == 1

    @cached_property
    def takes_result_without_call(self) -> bool:
        return self._keeps("user answer result")

    @cached_property
    def roles_that_take_parts(self) -> frozenset[str]:
        turns = _sample("system user answer user" + " call result" * bool(self.tool_format))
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

    def _format_of_calls(self, tools: tuple[Tool, ...]) -> ToolFormat | None:
        text = self._render(_sample("user call result"), tools)
        return next((format for format, call in _CALL_OF_FORMAT.items() if call.search(text)), None)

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
        """Nothing, if the template refuses them."""
        try:
            return self._render_or_raise(Conversation(turns, tools))
        except ApiError:
            return ""
