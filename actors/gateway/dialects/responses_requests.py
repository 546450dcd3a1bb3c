"""Requests to OpenAI's Responses API. Nothing is stored, so each brings its whole history."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.decoding import NULL, decode, decode_field
from tf_actor.actors.gateway.dialects.fields import (
    OPENAI_FIELDS,
    Label,
    Positive,
    SharedFields,
    given,
    unsupported_fields,
)
from tf_actor.actors.gateway.dialects.request import Conversation, Json, ParsedRequest, Tool, ToolChoice
from tf_actor.actors.gateway.dialects.tools import ChoiceField, parse_format, parse_tool_choice, parse_tools
from tf_actor.actors.gateway.dialects.turns import Part, Turns, text_of
from tf_actor.actors.gateway.errors import invalid, unsupported

_UNSUPPORTED = unsupported_fields(
    **OPENAI_FIELDS, background=(False,), prompt=(), top_logprobs=(0,), truncation=("disabled",)
)


class _Item(Struct, gc=False):
    type: Label | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: Label | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class _Reasoning(Struct):
    effort: Label | None = None


class _Text(Struct):
    format: Raw = NULL


class _Request(SharedFields, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    max_tokens: Positive | None = None
    tools: Raw = NULL
    tool_choice: ChoiceField = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[Label] | None = None
    metadata: Raw = NULL
    safety_identifier: Label | None = None
    previous_response_id: Label | None = None
    conversation: Raw = NULL


def parse_response(body: bytes) -> ParsedRequest:
    _UNSUPPORTED.refuse(body)
    request = decode(body, _Request)
    _refuse_unsupported(request)
    request.user = request.user or request.safety_identifier
    conversation = _conversation(request)
    choice = parse_tool_choice(request.tool_choice, conversation.tools, request.parallel_tool_calls)
    parsed = request.parsed(conversation, request.max_output_tokens or request.max_tokens)
    return replace(
        parsed.with_reply_schema(parse_format((request.text or _Text()).format, "text.format")),
        tool_choice=choice,
        options=replace(parsed.options, reflected=_reflected(request, conversation.tools, choice)),
    )


def _refuse_unsupported(request: _Request) -> None:
    if request.previous_response_id or request.conversation != NULL:
        param = "previous_response_id" if request.previous_response_id else "conversation"
        raise unsupported(param, "is not supported: nothing is stored, so send the whole history in `input`")
    if "message.output_text.logprobs" in (request.include or ()):
        raise unsupported("include", "cannot ask for logprobs: use /v1/chat/completions")


def _conversation(request: _Request) -> Conversation:
    turns = Turns()
    if request.instructions:
        turns.add("system", request.instructions)
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        _add_item(turns, item, f"input[{index}]")
    options = request.template_options((request.reasoning or _Reasoning()).effort)
    return Conversation(
        turns.finish(), parse_tools(request.tools, skip_hosted=True), options, images=turns.images
    )


def _add_item(turns: Turns, item: _Item, path: str) -> None:
    match item.type or "message":
        case "message" if item.role is None:
            raise invalid(f"{path}.role", "is missing")
        case "message" if item.role == "assistant":
            turns.add_assistant_text(text_of(item.content, f"{path}.content"))
        case "message":
            turns.add(str(item.role), turns.read(str(item.role), item.content, f"{path}.content"))
        case "reasoning":
            turns.add_reasoning(text_of(item.content or item.summary, f"{path}.content"))
        case "function_call":
            if not item.name:
                raise invalid(f"{path}.name", "must be a string")
            turns.add_call(item.call_id or "", item.name, item.arguments)
        case "function_call_output":
            turns.add_result(item.call_id or "", turns.read("tool", item.output, f"{path}.output"))
        case _:
            raise unsupported(f"{path}.type", f"cannot be `{item.type}`")


def _reflected(request: _Request, tools: tuple[Tool, ...], choice: ToolChoice) -> bytes:
    format = decode_field((request.text or _Text()).format, Json, "text.format")
    described = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
        for tool in tools
    ]
    return encode(
        {
            "instructions": _if_small(request.instructions, None),
            "max_output_tokens": request.max_output_tokens,
            "metadata": _if_small(decode_field(request.metadata, Json, "metadata") or {}, {}),
            "parallel_tool_calls": given(request.parallel_tool_calls, True),
            "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
            "temperature": given(request.temperature, 1.0),
            "top_p": given(request.top_p, 1.0),
            "presence_penalty": request.presence_penalty or 0.0,
            "frequency_penalty": request.frequency_penalty or 0.0,
            "text": {"format": _if_small(format or {"type": "text"}, {"type": "json_object"})},
            "tool_choice": {"type": "function", "name": choice.name} if choice.name else choice.mode,
            "tools": _if_small(described, []),
            "safety_identifier": request.safety_identifier,
        }
    )


def _if_small(value: object, otherwise: object) -> object:
    """Every heartbeat repeats these fields."""
    return value if len(encode(value)) <= limits.MAX_REFLECTED_BYTES else otherwise
