"""Requests to Anthropic's Messages API."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from tf_actor.actors.chat.request import Conversation, Json, ParsedRequest
from tf_actor.actors.dialects.decoding import NULL
from tf_actor.actors.dialects.fields import (
    OPENAI_FIELDS,
    Label,
    SamplingDefaults,
    SharedFields,
    StopStrings,
    Thinking,
    TokenLimit,
    token_limit,
    unsupported_fields,
)
from tf_actor.actors.dialects.tools import ChoiceField, parse_format, parse_tool_choice, parse_tools
from tf_actor.actors.dialects.turns import Turns
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import PromptTooLongError

_UNSUPPORTED = unsupported_fields(
    **OPENAI_FIELDS, container=(), mcp_servers=([],), thread=(), compaction=(), resumption=()
)


class _OutputConfig(Struct):
    effort: Label | None = None
    format: Raw = NULL


class _Message(Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json] | None = None
    clear_at: Label | None = None
    output_config: _OutputConfig | None = None


class _Metadata(Struct):
    user_id: Label | None = None


class _Request(SharedFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[Json] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    tools: Raw = NULL
    tool_choice: ChoiceField = None
    thinking: Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Raw = NULL
    metadata: _Metadata | None = None


def parse_messages(body: bytes, defaults: SamplingDefaults) -> ParsedRequest:
    request = _Request.read(body, defaults, _UNSUPPORTED)
    request.stop = request.stop_sequences or request.stop
    request.user = (request.metadata and request.metadata.user_id) or request.user
    conversation = _conversation(request)
    parsed = replace(
        request.parsed(conversation, token_limit(max_tokens=request.max_tokens)),
        tool_choice=parse_tool_choice(request.tool_choice, conversation.tools, None),
        thinking_budget=request.thinking.budget if request.thinking else None,
    )
    return parsed.with_reply_schema(
        parse_format((request.output_config or _OutputConfig()).format, "output_config.format")
        or parse_format(request.output_format, "output_format")
    )


def _conversation(request: _Request) -> Conversation:
    options = request.template_options(_effort(request), request.thinking.is_on if request.thinking else None)
    conversation = _turns(request).finish(options)
    *earlier, last = conversation.messages
    if last["role"] != "assistant" or "tool_calls" in last:
        return conversation
    if last["content"]:  # in this API, the reply continues it
        return replace(conversation, ending="open_turn")
    return replace(conversation, messages=earlier) if earlier else conversation


def _turns(request: _Request) -> Turns:
    turns = Turns(parse_tools(request.tools, skip_hosted=True))
    if request.system:
        turns.add_message("system", request.system, "system")
    last_user = max((at for at, message in enumerate(request.messages) if message.role == "user"), default=0)
    for index, message in enumerate(request.messages):
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        if message.role != "system" or (message.content and not is_cleared):
            turns.add_message(message.role, message.content, f"messages[{index}].content")
    return turns


def _effort(request: _Request) -> str | None:
    """A system message may change it."""
    configs = [request.output_config, *(message.output_config for message in request.messages)]
    return next((config.effort for config in reversed(configs) if config and config.effort), None)


def too_long_message(error: PromptTooLongError) -> str:
    """Agents match this wording. A prompt that fills the context exactly is over it by its reply's first token."""
    limit = error.max_model_len
    return f"prompt is too long: {max(error.tokens, limit + 1)} tokens > {limit} maximum"
