"""Requests to OpenAI's chat and completions routes."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.decoding import NULL, decode, is_one_of
from tf_actor.actors.gateway.dialects.fields import Label, Positive, SharedFields, given, unsupported_fields
from tf_actor.actors.gateway.dialects.request import Conversation, Json, ParsedRequest, Prompt
from tf_actor.actors.gateway.dialects.tools import ChoiceField, parse_format, parse_tool_choice, parse_tools
from tf_actor.actors.gateway.dialects.turns import Part, Turns
from tf_actor.actors.gateway.errors import invalid, unsupported
from tf_actor.protocol.generation import MAX_TOP_LOGPROBS

Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

_DEFAULT_COMPLETION_TOKENS = 16

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": ([], ["text"]),
    "audio": (),
    "web_search_options": (),
}
_UNSUPPORTED_IN_CHAT = unsupported_fields(**_UNSUPPORTED, echo=(False,))
_UNSUPPORTED_IN_COMPLETIONS = unsupported_fields(
    **_UNSUPPORTED,
    tools=([],),
    tool_choice=("none", "auto"),
    reasoning_effort=("none",),
    chat_template_kwargs=({},),
)


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _OpenAIFields(SharedFields, kw_only=True):
    max_completion_tokens: Positive | None = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    best_of: int | None = None
    response_format: Raw = NULL
    stream_options: _StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None


class _Function(Struct, gc=False):
    name: Label
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Raw = NULL


class _ChatRequest(_OpenAIFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Raw = NULL
    tool_choice: ChoiceField = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Label | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _CompletionRequest(_OpenAIFields, kw_only=True):
    prompt: str | list[int | str | tuple[int, ...]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None


def parse_chat(body: bytes) -> ParsedRequest:
    _UNSUPPORTED_IN_CHAT.refuse(body)
    request = decode(body, _ChatRequest)
    if request.add_special_tokens:
        raise unsupported("add_special_tokens", "cannot be true: the chat template adds them")
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true")
    alternatives = (request.top_logprobs or 0) if request.logprobs else None
    conversation = _conversation(request)
    return replace(
        _parsed(request, conversation, request.max_tokens, alternatives),
        tool_choice=parse_tool_choice(request.tool_choice, conversation.tools, request.parallel_tool_calls),
        needs_reasoning=request.reasoning_effort not in (None, "", "none"),
    )


def parse_completion(body: bytes) -> ParsedRequest:
    _UNSUPPORTED_IN_COMPLETIONS.refuse(body)
    request = decode(body, _CompletionRequest)
    prompt = _single_prompt(request.prompt)
    if request.add_special_tokens is False and isinstance(prompt, str):
        raise unsupported("add_special_tokens", "cannot be false: send token ids instead")
    prompt_only = request.max_tokens == 0 and not request.max_completion_tokens
    if prompt_only and not request.echo:
        raise invalid("max_tokens", "can be 0 only with `echo`")
    max_tokens = given(request.max_tokens, _DEFAULT_COMPLETION_TOKENS) or 1
    parsed = _parsed(request, prompt, max_tokens, request.logprobs)
    if not request.echo:
        return parsed
    return replace(
        parsed,
        sampling=replace(parsed.sampling, score_prompt=parsed.options.logprobs),
        options=replace(
            parsed.options, echo=prompt if isinstance(prompt, str) else "", prompt_only=prompt_only
        ),
    )


def _parsed(
    request: _OpenAIFields, prompt: Prompt, max_tokens: int | None, alternatives: int | None
) -> ParsedRequest:
    """`alternatives` is None when no logprobs are wanted."""
    if request.best_of not in (None, 1, request.n):
        raise unsupported("best_of", "must equal `n`")
    parsed = request.parsed(prompt, request.max_completion_tokens or max_tokens)
    return replace(
        parsed.with_reply_schema(parse_format(request.response_format, "response_format")),
        sampling=replace(parsed.sampling, top_logprobs=alternatives or 0),
        options=replace(
            parsed.options,
            include_usage=bool(request.stream_options and request.stream_options.include_usage),
            logprobs=alternatives is not None,
            tokens_as_ids=bool(request.return_tokens_as_token_ids),
            choices=request.n or 1,
        ),
    )


def _single_prompt(prompt: str | list[int | str | tuple[int, ...]]) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1 and not isinstance(only := prompt[0], int):
        return only if isinstance(only, str) else list(only)
    tokens = [token for token in prompt if isinstance(token, int)]
    if len(tokens) < len(prompt):
        raise unsupported("prompt", "must hold one prompt: a string, or a list of token ids")
    return tokens


def _conversation(request: _ChatRequest) -> Conversation:
    turns = Turns()
    for index, message in enumerate(request.messages):
        _add_message(turns, message, f"messages[{index}]")
    conversation = Conversation(
        turns.finish(),
        parse_tools(request.tools),
        request.template_options(request.reasoning_effort),
        images=turns.images,
    )
    if request.continue_final_message:
        if request.add_generation_prompt:
            raise invalid("continue_final_message", "cannot go with `add_generation_prompt`")
        return replace(conversation, ending="open_turn")
    return (
        replace(conversation, ending="closed_turn")
        if request.add_generation_prompt is False
        else conversation
    )


def _add_message(turns: Turns, message: _Message, path: str) -> None:
    if message.role == "function":
        raise unsupported(f"{path}.role", "cannot be `function`: use `tool`")
    if not is_one_of(message.function_call, (None,)):
        raise unsupported(f"{path}.function_call", "is not supported: use `tool_calls`")
    text = turns.read(message.role, message.content, f"{path}.content")
    if message.role == "tool":
        turns.add_result(message.tool_call_id or "", text)
        return
    turns.add(message.role, text, message.name)
    if message.role == "assistant":
        turns.add_reasoning(message.reasoning_content or message.reasoning or "")
        for call in message.tool_calls or ():
            turns.add_call(call.id or "", call.function.name, call.function.arguments)
