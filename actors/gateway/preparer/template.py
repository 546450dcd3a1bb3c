"""A model's chat template: what it can do, and conversations through it.

transformers runs templates in Jinja's immutable sandbox.
"""

import inspect
import re
from typing import Any

from msgspec.structs import replace
from transformers.utils.chat_template_utils import mark_control_tokens, render_jinja_template

from tf_actor.actors.gateway.dialects.request import Conversation, Json, Tool
from tf_actor.actors.gateway.dialects.turns import Turns
from tf_actor.actors.gateway.errors import ApiError, invalid
from tf_actor.actors.gateway.markup.harmony import REPLY_ENDS
from tf_actor.actors.gateway.markup.reasoning import THINK_END, THINK_START
from tf_actor.actors.gateway.preparer.harmony_turns import for_harmony, with_plain_results
from tf_actor.actors.gateway.preparer.mistral_turns import for_mistral
from tf_actor.actors.gateway.preparer.tool_turns import one_call_per_turn, tools_as_text
from tf_actor.protocol.from_preparer import ToolFormat

_PROBE_CALL: dict[ToolFormat, re.Pattern[str]] = {
    "hermes": re.compile(r'<tool_call>\s*\{"name": "probe", "arguments": \{"key"'),
    "llama3": re.compile(r'\{"name": "probe", "parameters": \{"key"'),
    "harmony": re.compile(r"to=functions\.probe.*<\|call\|>"),
    "mistral": re.compile(r'\[TOOL_CALLS\]\s*\[\{"name": "probe", "arguments": \{"key"'),
    "mistral_args": re.compile(r'\[TOOL_CALLS\]probe(\[CALL_ID\]probecall)?\[ARGS\]\{"key"'),
}
_PROBE_SYSTEM = "A probe's system prompt."
_NOTHING = re.compile("(?!)")
_SIGNS_OF_REASONING = ("think>", "enable_thinking", "reasoning_effort")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """A broken template raises now, not at the first request."""
        self._tokenizer = tokenizer
        source = str(tokenizer.chat_template)
        self.can_reason = any(sign in source for sign in _SIGNS_OF_REASONING)
        self._reads_reasoning = "reasoning_content" in source
        self._control_token = _control_token_pattern(tokenizer, source)
        self._reserved_options = {
            "messages",
            *tokenizer.special_tokens_map,
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *inspect.signature(render_jinja_template).parameters,
        }
        self._apply(Conversation([{"role": "user", "content": "Hello"}]), tokenize=False)
        probe = Tool("probe", "A probe.", {"type": "object", "properties": {"key": {"type": "string"}}})
        self._own_format = self._format_of_calls((probe,))
        self._shows_calls_without_tools = self._format_of_calls(()) is not None
        self._keeps_system = _PROBE_SYSTEM in self._render_probe((probe,), _PROBE_SYSTEM)
        self.stop_tokens: set[int] = set()
        """Those that end a reply in this format, whatever the checkpoint's files list."""
        if self._own_format == "harmony":
            tokenizer.chat_template = with_plain_results(source)
            added = tokenizer.get_added_vocab()
            self.stop_tokens = {added[marker] for marker in REPLY_ENDS if marker in added}

    @property
    def tool_format(self) -> ToolFormat:
        return self._own_format or "hermes"

    def render(self, conversation: Conversation) -> str:
        adapted = self._adapt(conversation)
        if self._own_format != "harmony":
            return str(self._apply(adapted, tokenize=False))
        # This template refuses a turn that quotes its markers, unless they are marked as text.
        marked = replace(adapted, messages=mark_control_tokens(adapted.messages, self._control_token))
        return str(mark_control_tokens(self._apply(marked, tokenize=False), _NOTHING))  # drops the marks

    def encode(self, conversation: Conversation) -> list[int]:
        """Only the template makes control tokens, BOS among them; those typed in a message stay text."""
        adapted = self._adapt(conversation)
        return list(self._apply(adapted, sanitize_control_tokens=True, return_dict=False))

    def _adapt(self, conversation: Conversation) -> Conversation:
        if reserved := self._reserved_options.intersection(conversation.template_options):
            raise invalid("chat_template_kwargs", f"cannot set `{min(reserved)}`")
        if self._reads_reasoning:
            conversation = replace(
                conversation, messages=[*map(_with_reasoning_apart, conversation.messages)]
            )
        if self._own_format is None or not (conversation.tools or self._shows_calls_without_tools):
            return tools_as_text(conversation)
        if self._own_format == "llama3":
            return replace(conversation, messages=one_call_per_turn(conversation.messages))
        if self._own_format in ("mistral", "mistral_args"):
            return replace(conversation, messages=for_mistral(conversation.messages, self._keeps_system))
        return for_harmony(conversation) if self._own_format == "harmony" else conversation

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        inputs: Json = {
            "conversation": conversation.messages,
            "tools": [tool.for_template() for tool in conversation.tools] or None,
            **conversation.template_options,
        }
        if options.get("sanitize_control_tokens"):
            inputs = {name: self._mark_keys(value) for name, value in inputs.items()}
        try:
            return self._tokenizer.apply_chat_template(
                add_generation_prompt=conversation.ending == "new_turn",
                continue_final_message=conversation.ending == "open_turn",
                **inputs,
                **options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ApiError(400, f"The model's chat template failed: {error}", "messages") from None

    def _mark_keys(self, value: Any) -> Any:
        """transformers keeps control tokens out of values only, and a schema's keys are users' text too."""
        if isinstance(value, list):
            return [self._mark_keys(member) for member in value]
        if isinstance(value, dict):
            return {
                mark_control_tokens(key, self._control_token): self._mark_keys(member)
                for key, member in value.items()
            }
        return value

    def _format_of_calls(self, tools: tuple[Tool, ...]) -> ToolFormat | None:
        """A model calls tools in the way that its template shows it earlier calls."""
        text = self._render_probe(tools)
        return next((format for format, call in _PROBE_CALL.items() if call.search(text)), None)

    def _render_probe(self, tools: tuple[Tool, ...], system_prompt: str = "") -> str:
        """A call and its result, or nothing if the template refuses them."""
        turns = Turns()
        if system_prompt:
            turns.add("system", system_prompt)
        turns.add("user", "Hello")
        turns.add_call("probecall", "probe", {"key": "value"})
        turns.add_result("probecall", "Done")
        try:
            return str(self._apply(Conversation(turns.finish(), tools), tokenize=False))
        except ApiError:
            return ""


def _with_reasoning_apart(turn: Json) -> Json:
    """A template could not part them itself: markers in a message reach it as text."""
    if turn["role"] != "assistant" or "reasoning_content" in turn or THINK_END not in turn["content"]:
        return turn
    thought, _, answer = turn["content"].partition(THINK_END)
    return turn | {
        "reasoning_content": thought.rpartition(THINK_START)[2].strip("\n"),
        "content": answer.lstrip("\n"),
    }


def _control_token_pattern(tokenizer: Any, template_source: str) -> re.Pattern[str]:
    names = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (token.content.strip() and token.content in template_source)
    ]
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
