"""Requests to OpenAI's Responses API. Nothing is stored, so each brings its whole history."""

from typing import Annotated

from msgspec import Meta, Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from tf_actor.actors.chat.request import Json, ParsedRequest, Tool, ToolChoice
from tf_actor.actors.dialects.decoding import NULL, decode_field
from tf_actor.actors.dialects.fields import (
    OPENAI_FIELDS,
    Label,
    SamplingDefaults,
    SharedFields,
    TokenLimit,
    given,
    token_limit,
    unsupported_fields,
)
from tf_actor.actors.dialects.responses_items import History
from tf_actor.actors.dialects.tools import ChoiceField, parse_format, parse_tool_choice, parse_tools
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import unsupported

_UNSUPPORTED = unsupported_fields(
    **OPENAI_FIELDS, background=(False,), prompt=(), top_logprobs=(0,), truncation=("disabled",)
)


class _Reasoning(Struct):
    effort: Label | None = None


class _Text(Struct):
    format: Raw = NULL


class _Request(SharedFields, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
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


def parse_response(body: bytes, defaults: SamplingDefaults) -> ParsedRequest:
    request = _Request.read(body, defaults, _UNSUPPORTED)
    _refuse_unsupported(request)
    request.user = request.user or request.safety_identifier
    history = _history(request)
    if history.format:
        request.text = _Text(Raw(encode(history.format)))
    conversation = history.turns.finish(request.template_options(history.effort))
    choice = parse_tool_choice(request.tool_choice, conversation.tools, request.parallel_tool_calls)
    max_tokens = token_limit(max_output_tokens=request.max_output_tokens, max_tokens=request.max_tokens)
    parsed = request.parsed(conversation, max_tokens)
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


def _history(request: _Request) -> History:
    history = History(
        parse_tools(request.tools, skip_hosted=True), (request.reasoning or _Reasoning()).effort
    )
    if request.instructions:
        history.turns.add("system", [request.instructions])
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        history.add(item, f"input[{index}]")
    return history


def _reflected(request: _Request, tools: tuple[Tool, ...], choice: ToolChoice) -> bytes:
    format = decode_field((request.text or _Text()).format, Json, "text.format")
    return encode(
        {
            "instructions": _if_small(request.instructions, None),
            "max_output_tokens": token_limit(max_output_tokens=request.max_output_tokens),
            "metadata": _if_small(decode_field(request.metadata, Json, "metadata") or {}, {}),
            "parallel_tool_calls": given(request.parallel_tool_calls, True),
            "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
            "temperature": given(request.temperature, 1.0),
            "top_p": given(request.top_p, 1.0),
            "presence_penalty": request.presence_penalty or 0.0,
            "frequency_penalty": request.frequency_penalty or 0.0,
            "text": {"format": _if_small(format or {"type": "text"}, {"type": "json_object"})},
            "tool_choice": {"type": "function", "name": choice.name} if choice.name else choice.mode,
            "tools": _if_small([_described(tool) for tool in tools], []),
            "safety_identifier": request.safety_identifier,
        }
    )


def _described(tool: Tool) -> Json:
    """Describes the tool as the model sees it."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **fields, "strict": tool.strict}


def _if_small(value: object, otherwise: object) -> object:
    """Every heartbeat repeats these fields."""
    return value if len(encode(value)) <= limits.MAX_REFLECTED_BYTES else otherwise
