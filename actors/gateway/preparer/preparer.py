"""Turns a request's body into a generation that the workers can run without further checks."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.anthropic_errors import too_long_message
from tf_actor.actors.gateway.dialects.anthropic_requests import parse_messages
from tf_actor.actors.gateway.dialects.openai_requests import parse_chat, parse_completion
from tf_actor.actors.gateway.dialects.request import Conversation, ParsedRequest, Prompt
from tf_actor.actors.gateway.dialects.responses_requests import parse_response
from tf_actor.actors.gateway.errors import ApiError, PromptTooLongError, invalid, unsupported
from tf_actor.actors.gateway.markup.reasoning import THINK_END, THINK_START
from tf_actor.actors.gateway.preparer.checks import check_model, check_tokens
from tf_actor.actors.gateway.preparer.deepseek_template import DeepSeekTemplate
from tf_actor.actors.gateway.preparer.grammars import Grammars, constraint_param
from tf_actor.actors.gateway.preparer.queries import Queries
from tf_actor.actors.gateway.preparer.scopes import cache_salt, caller
from tf_actor.actors.gateway.preparer.tokenizer import PromptTokenizer
from tf_actor.actors.gateway.preparer.vocabulary import read_vocabulary
from tf_actor.protocol.from_preparer import Answered, Deferred, Markup, Prepared, Rejected, Vocabulary
from tf_actor.protocol.generation import Generation, Sampling, Tile, page_marks
from tf_actor.protocol.pages import pack_tokens, page_keys
from tf_actor.protocol.to_preparer import Prepare, ServedModel

PARSERS: dict[str, Callable[[bytes], ParsedRequest]] = {
    "chat": parse_chat,
    "completions": parse_completion,
    "messages": parse_messages,
    "responses": parse_response,
}
_QUERIES: dict[str, Callable[[Queries, bytes], bytes]] = {
    "tokenize": Queries.tokenize,
    "detokenize": Queries.detokenize,
    "count_tokens": Queries.count_tokens,
}
_TAIL_TOKENS = 16  # enough to spell a marker and the whitespace after it


def _has_images(prompt: Prompt) -> bool:
    return isinstance(prompt, Conversation) and bool(prompt.images)


class Preparer:
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._tokenizer = PromptTokenizer(served)
        self._queries = Queries(served, self._tokenizer)
        self._grammars = Grammars(served)

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._tokenizer.backend, self._served.vocab_size)

    def prepare(self, order: Prepare, body: bytes) -> Prepared | Answered | Deferred | Rejected:
        request = None
        try:
            if order.dialect in _QUERIES:
                return Answered(_QUERIES[order.dialect](self._queries, body))
            request = PARSERS[order.dialect](body)
            check_model(self._served, request.model)
            if order.defers_grammar and (
                constraint_param(request) or (self._served.vision and _has_images(request.prompt))
            ):
                return Deferred()
            return self._prepared(order, request)
        except ApiError as error:
            message = error.message
            if isinstance(error, PromptTooLongError) and order.dialect in ("messages", "count_tokens"):
                message = too_long_message(error)
            stream = request is not None and request.options.stream
            return Rejected(error.status, message, error.param, error.code, stream)

    def _prepared(self, order: Prepare, request: ParsedRequest) -> Prepared:
        tokens, tiles = self._tokens_and_tiles(request.prompt)
        room = self._served.max_model_len - len(tokens)
        max_tokens = min(request.max_tokens or room, room)
        options = replace(request.options, markup=self._markup(request, tokens))
        if options.echo == "":
            options = replace(options, echo=self._tokenizer.decode(tokens))
        may_think = isinstance(request.prompt, Conversation) and self._tokenizer.template.can_reason
        sampling = self._sampling(request, max_tokens)
        packed = pack_tokens(tokens)
        generation = Generation(
            id=order.id,
            tokens=packed,
            prompt_length=len(tokens),
            max_tokens=max_tokens,
            sampling=self._grammars.constrain(sampling, request, options.markup, may_think),
            page_keys=page_keys(cache_salt(order.tenant, request), packed, page_marks(tiles)),
            priority=request.priority,
            caller=caller(order.tenant, request),
            tiles=tiles,
        )
        return Prepared(generation, options)

    def _markup(self, request: ParsedRequest, tokens: list[int]) -> Markup:
        if not isinstance(conversation := request.prompt, Conversation):
            return Markup()
        template, choice = self._tokenizer.template, request.tool_choice
        if request.needs_reasoning and not template.can_reason:
            raise unsupported("reasoning_effort", "is not supported: this model does not reason")
        markup = self._markup_without_tools(conversation, tokens)
        if not conversation.tools or choice.mode == "none":
            return markup
        names = tuple(tool.name for tool in conversation.tools)
        return replace(
            markup, tool_format=template.tool_format, tool_names=names, single_call=not choice.parallel
        )

    def _markup_without_tools(self, conversation: Conversation, tokens: list[int]) -> Markup:
        template = self._tokenizer.template
        if isinstance(template, DeepSeekTemplate):
            return Markup(template.reasoning_state(conversation), is_deepseek=True)
        if template.tool_format == "harmony":
            return Markup(harmony=conversation.ending)
        return Markup(self._reasoning_state(conversation, tokens))

    def _reasoning_state(
        self, conversation: Conversation, tokens: list[int]
    ) -> Literal["none", "optional", "open"]:
        """Some templates open the thought for the model, and some close it to keep the model from thinking."""
        tail = self._tokenizer.decode(tokens[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK_START):
            return "open"
        return "none" if tail.endswith(THINK_END) or conversation.ending == "open_turn" else "optional"

    def _tokens_and_tiles(self, prompt: Prompt) -> tuple[list[int], tuple[Tile, ...]]:
        if not (isinstance(prompt, Conversation) and prompt.images):
            return self._prompt_tokens(prompt), ()
        with_images = self._tokenizer.encode_with_images(prompt)
        self._check_prompt("messages", with_images.tokens)  # before any pixel is decoded
        return with_images.tokens, with_images.tiles()

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Conversation):
            param, tokens = "messages", self._tokenizer.encode_chat(prompt)
        elif isinstance(prompt, str):
            param, tokens = "prompt", self._tokenizer.encode_text(prompt) if prompt else []
        else:
            param, tokens = "prompt", prompt
        self._check_prompt(param, tokens)
        return tokens

    def _check_prompt(self, param: str, tokens: list[int]) -> None:
        if not tokens:
            raise invalid(param, "must not be empty")
        if len(tokens) >= self._served.max_model_len:
            raise PromptTooLongError(self._served.max_model_len, len(tokens))
        check_tokens(self._served, param, tokens)

    def _sampling(self, request: ParsedRequest, max_tokens: int) -> Sampling:
        sampling = request.sampling
        check_tokens(self._served, "logit_bias", sampling.logit_bias)
        check_tokens(self._served, "stop_token_ids", sampling.stop_tokens)
        stop_tokens = {*sampling.stop_tokens, *(() if request.ignore_eos else self._tokenizer.eos_tokens)}
        if len(stop_tokens) > limits.MAX_STOP_TOKENS:
            problem = (
                f"may hold at most {limits.MAX_STOP_TOKENS} tokens, the model's own stop tokens included"
            )
            raise invalid("stop_token_ids", problem)
        return replace(
            sampling,
            top_k=sampling.top_k if sampling.top_k < self._served.vocab_size else 0,
            stop_tokens=tuple(sorted(stop_tokens)),
            min_tokens=min(sampling.min_tokens, max_tokens),
        )
