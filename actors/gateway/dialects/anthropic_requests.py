"""Requests to Anthropic's Messages API."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.decoding import NULL, decode
from tf_actor.actors.gateway.dialects.fields import (
    OPENAI_FIELDS,
    Label,
    Positive,
    SharedFields,
    StopStrings,
    unsupported_fields,
)
from tf_actor.actors.gateway.dialects.request import Conversation, Json, ParsedRequest
from tf_actor.actors.gateway.dialects.tools import ChoiceField, parse_format, parse_tool_choice, parse_tools
from tf_actor.actors.gateway.dialects.turns import Part, Turns, part_text, text_of
from tf_actor.actors.gateway.errors import invalid

_UNSUPPORTED = unsupported_fields(**OPENAI_FIELDS, container=(), mcp_servers=([],))
# One agent opens its system prompt with this block, which differs in each request and would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class _Block(Part, gc=False):
    thinking: str | None = None
    id: str | None = None
    name: Label | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Part] | None = None


class _Message(Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block] | None = None


class _Thinking(Struct):
    type: Label


class _OutputConfig(Struct):
    effort: Label | None = None
    format: Raw = NULL


class _Metadata(Struct):
    user_id: Label | None = None


class _Request(SharedFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[Part] | None = None
    max_tokens: Positive | None = None
    stop_sequences: StopStrings | None = None
    tools: Raw = NULL
    tool_choice: ChoiceField = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Raw = NULL
    metadata: _Metadata | None = None


def parse_messages(body: bytes) -> ParsedRequest:
    _UNSUPPORTED.refuse(body)
    request = decode(body, _Request)
    request.stop = request.stop_sequences or request.stop
    request.user = (request.metadata and request.metadata.user_id) or request.user
    output = request.output_config or _OutputConfig()
    conversation = _conversation(request, output.effort)
    parsed = replace(
        request.parsed(conversation, request.max_tokens),
        tool_choice=parse_tool_choice(request.tool_choice, conversation.tools, None),
    )
    return parsed.with_reply_schema(
        parse_format(output.format, "output_config.format")
        or parse_format(request.output_format, "output_format")
    )


def _conversation(request: _Request, effort: str | None) -> Conversation:
    turns = Turns()
    if system := _system_prompt(request.system):
        turns.add("system", system)
    for index, message in enumerate(request.messages):
        _add_message(turns, message, f"messages[{index}].content")
    options = request.template_options(
        effort, request.thinking.type != "disabled" if request.thinking else None
    )
    conversation = Conversation(
        turns.finish(), parse_tools(request.tools, skip_hosted=True), options, images=turns.images
    )
    *earlier, last = conversation.messages
    if last["role"] != "assistant" or "tool_calls" in last:
        return conversation
    if last["content"]:  # in this API, the reply continues it
        return replace(conversation, ending="open_turn")
    return replace(conversation, messages=earlier) if earlier else conversation


def _system_prompt(system: str | list[Part] | None) -> str:
    if isinstance(system, list):
        system = [part for part in system if not (part.text or "").startswith(_BILLING_BLOCK)]
    return text_of(system, "system")


def _add_message(turns: Turns, message: _Message, path: str) -> None:
    if not isinstance(message.content, list):
        turns.add(message.role, message.content or "")
    elif message.role == "assistant":
        _add_assistant_blocks(turns, message.content, path)
    else:
        _add_user_blocks(turns, message.role, message.content, path)


def _add_user_blocks(turns: Turns, role: str, blocks: list[_Block], path: str) -> None:
    texts = []
    for index, block in enumerate(blocks):
        if block.type == "tool_result":
            turns.add_result(
                block.tool_use_id or "", turns.read("tool", block.content, f"{path}[{index}].content")
            )
        else:
            texts.append(turns.read_part(role, block, f"{path}[{index}]"))
    if texts or not blocks:
        turns.add(role, "".join(texts))


def _add_assistant_blocks(turns: Turns, blocks: list[_Block], path: str) -> None:
    texts = (
        part_text(block, f"{path}[{index}]")
        for index, block in enumerate(blocks)
        if block.type not in ("tool_use", "thinking", "redacted_thinking")
    )
    turns.add("assistant", "".join(texts))
    turns.add_reasoning("".join(block.thinking or "" for block in blocks))
    for index, block in enumerate(blocks):
        if block.type != "tool_use":
            continue
        if not block.name:
            raise invalid(f"{path}[{index}].name", "must be a string")
        turns.add_call(block.id or "", block.name, block.input)
