"""Prompts of DeepSeek-V4 and V4.1. They have no Jinja template: DeepSeek's own package writes them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import deepseek_recipe as recipe

from tf_actor.actors.chat.content import BREAK
from tf_actor.actors.chat.formats.record import Template
from tf_actor.actors.chat.history.tool_turns import stray_results_as_user
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.actors.http.errors import ApiError, invalid
from tf_actor.protocol.messages.from_preparer import Reasoning

Result = TypeVar("Result")

_EFFORTS: dict[str, Literal["low", "high", "xhigh", "max"]] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "xhigh",
    "max": "max",
    "ultra": "max",
}
_GROUNDING = ("ref", "box", "point", "polygon")
_HEADER_TOKENS = 2  # the assistant's, then `<think>` or `</think>`


class DeepSeekTemplate(Template):
    can_reason = True

    def __init__(self, format: str, folder: Path, added_tokens: dict[str, int]) -> None:
        """A tokenizer that lacks the format's control tokens raises now, not at the first request."""
        self.format = format
        encoding = recipe.DeepseekV4Encoding() if format == "dsml_v4" else recipe.DeepseekV41Encoding()
        tokenizer = recipe.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._encoding = encoding.with_special_tokens(_special_tokens(added_tokens)).with_tokenizer(tokenizer)
        answered = [recipe.UserMessage("Hello"), recipe.AssistantMessage("Hello")]
        self._encoding.encode(recipe.Conversation(answered, tools=[recipe.ToolDefinition("probe")]))
        self.stop_tokens = self.end_of_turn = {added_tokens[recipe.SpecialToken.Eos.default_str()]}

    def render(self, conversation: Conversation) -> str:
        return _through(self._encoding.render_conversation, conversation).prompt

    def encode(self, conversation: Conversation) -> list[int]:
        """The package tokenises messages without the added tokens, so what is typed in them stays text."""
        tokens = _through(self._encoding.encode, conversation)
        return tokens[:-_HEADER_TOKENS] if conversation.ending == "closed_turn" else tokens

    def reasoning_state(self, conversation: Conversation, tokens: list[int]) -> Reasoning:
        if conversation.ending == "closed_turn" or not _thinks(conversation.template_options):
            return "none"
        if conversation.ending == "new_turn":
            return "open"
        last = conversation.messages[-1]
        if last["content"]:
            return "none"
        return "continued" if "reasoning_content" in last else "open"


def _special_tokens(added_tokens: dict[str, int]) -> recipe.SpecialTokens:
    """Grounding tokens count as such in an assistant's turn. Without them in the tokenizer, they must be text."""
    usual = recipe.SpecialTokens()
    if usual.token(recipe.SpecialToken.Ref) in added_tokens:
        return usual
    names = [name + end for name in _GROUNDING for end in ("", "_end")]
    return recipe.SpecialTokens(**{name: f"\0no {name}\0" for name in names})


def _through(write: Callable[[recipe.Conversation], Result], conversation: Conversation) -> Result:
    try:
        return write(_for_recipe(conversation))
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise ApiError(400, f"DeepSeek's prompt format refuses this request: {error}", "messages") from None


def _for_recipe(conversation: Conversation) -> recipe.Conversation:
    *earlier, last = map(_with_plain_content, stray_results_as_user(conversation.messages))
    is_open = conversation.ending == "open_turn"
    if is_open and (last["role"] != "assistant" or "tool_calls" in last):
        raise invalid("continue_final_message", "needs the last message to be the assistant's, without calls")
    options = conversation.template_options
    thinks, effort = _thinks(options), _EFFORTS.get(str(options.get("reasoning_effort")))
    return recipe.Conversation(
        [*(_message(turn, thinks) for turn in earlier), _message(last, thinks, is_open)],
        thinking_mode=thinks,
        reasoning_effort=effort if thinks else None,
        tools=[
            recipe.ToolDefinition(tool.name, tool.description, _in_64_bits(tool.parameters or {}))
            for tool in conversation.tools
        ],
        **_reply_format(conversation),
    )


def _with_plain_content(turn: Json) -> Json:
    """DeepSeek's API puts a blank line between parts."""
    return turn | {"content": turn["content"].replace(BREAK, "\n\n")}


def _thinks(options: Json) -> bool:
    """Clients of vLLM and SGLang call DeepSeek's switch `thinking`."""
    switches = (options.get("thinking"), options.get("enable_thinking"))
    return next((bool(on) for on in switches if on is not None), options.get("reasoning_effort") != "none")


def _reply_format(conversation: Conversation) -> dict[str, Any]:
    if (reply := conversation.reply_schema) is None:
        return {}
    if reply.is_given:
        return {"response_schema": _in_64_bits(reply.schema)}
    return {"response_format": "json_object"}


def _in_64_bits(schema: Json) -> Any:
    """The package takes a larger integer only as a float, and JavaScript rounds the largest `u64` up to one."""
    return json.loads(json.dumps(schema), parse_int=_integer_or_float)


def _integer_or_float(digits: str) -> int | float:
    return number if -(2**63) <= (number := int(digits)) < 2**64 else float(digits)


def _message(turn: Json, thinks: bool, is_open: bool = False) -> recipe.Message:
    match turn["role"]:
        case "system":
            return recipe.SystemMessage(turn["content"])
        case "tool":
            return recipe.ToolMessage(turn["content"], turn["tool_call_id"])
        case "assistant":
            calls = [*map(_call, turn.get("tool_calls", ()))] or None
            thought = turn.get("reasoning_content", "") if thinks else None
            return recipe.AssistantMessage(turn["content"], thought, calls, is_open)
    return recipe.UserMessage(turn["content"])


def _call(call: Json) -> recipe.ToolCall:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return recipe.ToolCall(call["id"], call["function"]["name"], text)
