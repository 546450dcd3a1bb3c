"""A model's chat template, and conversations through it.

transformers runs templates in Jinja's immutable sandbox.
"""

import inspect
import re
from itertools import accumulate
from typing import Any

from msgspec.structs import replace
from transformers.utils.chat_template_utils import (
    encode_marked_chat,
    mark_control_tokens,
    render_jinja_template,
)

from tf_actor.actors.chat.content import BREAK, as_parts, as_text
from tf_actor.actors.chat.formats.record import Template
from tf_actor.actors.chat.formats.registry import FALLBACK, FORMATS
from tf_actor.actors.chat.history.thoughts import (
    begun_thought,
    reasoning_state,
    token_and_label,
    with_reasoning_apart,
    without_reasoning,
)
from tf_actor.actors.chat.history.tool_turns import with_schema_in_description
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.actors.chat.templates.adapting import adapted
from tf_actor.actors.chat.templates.source import DATES, cuts_thoughts, date_formats, dates_by_format, mended
from tf_actor.actors.chat.templates.traits import Traits
from tf_actor.actors.http.errors import ApiError, invalid
from tf_actor.protocol.messages.from_preparer import Reasoning

_NOTHING = re.compile("(?!)")
_THOUGHT_MARKERS = [each.thought_markers for each in FORMATS.values()]
# Without its first character, an opening marker is also found in a closing one.
_SIGNS_OF_REASONING = {"enable_thinking", "reasoning_effort", *(start[1:] for start, _ in _THOUGHT_MARKERS)}
_SPELLED_MARKER = re.compile(r"<[|/][\w|]+>|<\w+_of_\w+>")
_HEADER_TOKENS = 16  # enough to spell an empty thought


class ChatTemplate(Template):
    def __init__(self, tokenizer: Any) -> None:
        """A broken template raises now, not at the first request."""
        self._tokenizer = tokenizer
        given = tokenizer.chat_template  # Some checkpoints have a second one for requests with tools.
        named = given if isinstance(given, dict) else {"default": given}
        tokenizer.chat_template = {name: mended(each) for name, each in named.items()}
        source = "".join(named.values())
        self._date_formats = date_formats(source)
        self.can_reason = any(sign in source for sign in _SIGNS_OF_REASONING)
        self.thought_markers = next(
            (each for each in _THOUGHT_MARKERS if each[1] in source), FALLBACK.thought_markers
        )
        self._added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._control_token = _control_token_pattern(tokenizer, source)
        self._reserved_options = {
            "messages",
            DATES,
            *tokenizer.special_tokens_map,
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *inspect.signature(render_jinja_template).parameters,
        }
        self._render_as_it_is(Conversation([{"role": "user", "content": "Hello"}]))
        self._traits = Traits(self._render_as_it_is)
        format = self._traits.format or FALLBACK
        self.format = format.name
        if format.reply_ends:
            self.stop_tokens = {
                self._added_tokens[end] for end in format.reply_ends if end in self._added_tokens
            }
        else:
            self._find_end_of_turn(self._traits.after_answer.lstrip())
        reads_reasoning = "reasoning_content" in source or self._traits.takes_thinking_parts
        self._takes_thoughts_apart = reads_reasoning and self.thought_markers[1] in source
        self._cuts_thoughts = cuts_thoughts(source)

    def render(self, conversation: Conversation) -> str:
        earlier, thought = self._without_begun_thought(conversation)
        shown = self._adapt(earlier)
        # A template may refuse a turn that quotes its markers, unless they are marked as text.
        marked = replace(shown, messages=mark_control_tokens(shown.messages, self._control_token))
        return str(mark_control_tokens(self._apply_leniently(marked, tokenize=False), _NOTHING)) + thought

    def encode(self, conversation: Conversation) -> list[int]:
        """Only the template makes control tokens, BOS among them; those typed in a message stay text."""
        earlier, thought = self._without_begun_thought(conversation)
        tokens = list(
            self._apply_leniently(self._adapt(earlier), sanitize_control_tokens=True, return_dict=False)
        )
        return self._without_own_thought(tokens) + self._encode_thought(thought) if thought else tokens

    def reasoning_state(self, conversation: Conversation, tokens: list[int]) -> Reasoning:
        prompts_end = self._tokenizer.backend_tokenizer.decode(
            tokens[-_HEADER_TOKENS:], skip_special_tokens=False
        )
        return reasoning_state(conversation, prompts_end, self.thought_markers)

    def _find_end_of_turn(self, after_answer: str) -> None:
        """A base model that was tuned on chats often has configs that still name only the end of a text."""
        markers = [name for name in self._added_tokens if name.strip() and after_answer.startswith(name)]
        if markers:
            self.end_of_turn = {self._added_tokens[max(markers, key=len)]}
        elif spelled := _SPELLED_MARKER.match(after_answer):
            self.spelled_ends = (spelled[0],)

    def _without_begun_thought(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Templates drop or rewrite a thought in a turn, so one that the reply continues goes around them."""
        thought = begun_thought(conversation, self.thought_markers)
        if not thought or token_and_label(self.thought_markers[0])[0] not in self._added_tokens:
            return conversation, ""
        earlier = conversation.messages[:-1] or [{"role": "user", "content": ""}]
        return replace(conversation, messages=earlier, ending="new_turn"), thought

    def _without_own_thought(self, tokens: list[int]) -> list[int]:
        """The template may have opened one for the reply, or put an empty one."""
        (start, label), end = token_and_label(self.thought_markers[0]), self.thought_markers[1]
        for position in range(max(len(tokens) - _HEADER_TOKENS, 0), len(tokens)):
            rest = self._tokenizer.decode(tokens[position + 1 :]).removeprefix(label).strip()
            if tokens[position] == self._added_tokens[start] and rest in ("", end):
                return tokens[:position]
        return tokens

    def _encode_thought(self, thought: str) -> list[int]:
        start, end = self.thought_markers
        inside, closing, after = thought.removeprefix(start).partition(end)
        inside, after = mark_control_tokens([inside, after], self._control_token)
        return list(encode_marked_chat(self._tokenizer, start + inside + closing + after))

    def _adapt(self, conversation: Conversation) -> Conversation:
        if reserved := self._reserved_options.intersection(conversation.template_options):
            raise invalid("chat_template_kwargs", f"cannot set `{min(reserved)}`")
        # transformers drops its own marks from a text, so the rewrites must see the text without them.
        turns = self._with_thoughts_in_place(mark_control_tokens(conversation.messages, _NOTHING))
        shown = adapted(replace(conversation, messages=turns), self._traits)
        return replace(shown, messages=[turn | {"content": self._content(turn)} for turn in shown.messages])

    def _with_thoughts_in_place(self, turns: list[Json]) -> list[Json]:
        """Thoughts that came inside the content go where the template wants them, which may be nowhere."""
        if self._takes_thoughts_apart:
            return [with_reasoning_apart(turn, self.thought_markers) for turn in turns]
        if self._cuts_thoughts:
            return [*(without_reasoning(turn, self.thought_markers) for turn in turns[:-1]), turns[-1]]
        return turns

    def _content(self, turn: Json) -> str | list[Json]:
        content, thought = turn["content"], turn.get("reasoning_content")
        if BREAK in content and self._parts_spell_a_token(content):
            content = as_text(content)
        if thought and self._traits.takes_thinking_parts:
            return [{"type": "thinking", "thinking": thought}, *as_parts(content)]
        if BREAK in content and turn["role"] in self._traits.roles_that_take_parts:
            return as_parts(content)
        return as_text(content)

    def _parts_spell_a_token(self, content: str) -> bool:
        """Control tokens are kept out of each part alone, and a template may join parts, or trim and join them."""
        parts = mark_control_tokens(content.split(BREAK), _NOTHING)
        for pieces in parts, [*map(str.strip, parts)]:
            joints = set(accumulate(map(len, pieces)))
            for found in self._control_token.finditer("".join(pieces)):
                if not joints.isdisjoint(range(found.start() + 1, found.end())):
                    return True
        return False

    def _render_as_it_is(self, conversation: Conversation) -> str:
        return str(self._apply(conversation, tokenize=False))

    def _apply_leniently(self, conversation: Conversation, **options: bool) -> Any:
        """Templates that restate schemas know only the plainest, and agents cannot change their tools."""
        try:
            return self._apply(conversation, **options)
        except ApiError:
            if not conversation.tools:
                raise
        tools = tuple(map(with_schema_in_description, conversation.tools))
        return self._apply(replace(conversation, tools=tools), **options)

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        inputs: Json = {
            "conversation": conversation.messages,
            "tools": [tool.for_template() for tool in conversation.tools] or None,
            **conversation.template_options,
        }
        if options.get("sanitize_control_tokens"):
            inputs = {name: self._mark_keys(value) for name, value in inputs.items()}
        try:
            inputs[DATES] = dates_by_format(self._date_formats, conversation.date)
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
            return {self._mark_key(key): self._mark_keys(member) for key, member in value.items()}
        return value

    def _mark_key(self, key: str) -> str:
        """Empty marks at its edges keep a key from making a token with the template's own brackets."""
        pattern = self._control_token
        if FORMATS[self.format].makes_tags_of_keys and pattern.search(f"<{key}></{key}>"):
            pattern = re.compile(rf"{pattern.pattern}|\A|\Z")
        return str(mark_control_tokens(key, pattern))


def _control_token_pattern(tokenizer: Any, template_source: str) -> re.Pattern[str]:
    names = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (token.content.strip() and token.content in template_source)
    ]
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
