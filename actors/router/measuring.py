"""Finding a request's `Demand`, in a preparer's process. It refuses nothing: that is left to the backend."""

from hashlib import blake2b

import msgspec
from msgspec import Struct

from tf_actor.actors.gateway.dialects.decoding import decode
from tf_actor.actors.gateway.dialects.request import Conversation, ParsedRequest, Prompt
from tf_actor.actors.gateway.errors import ApiError, PromptTooLongError
from tf_actor.actors.gateway.preparer.preparer import PARSERS
from tf_actor.actors.gateway.preparer.tokenizer import PromptTokenizer
from tf_actor.actors.router.policy import Demand
from tf_actor.protocol.from_preparer import Answered, Vocabulary
from tf_actor.protocol.pages import KEY_BYTES, pack_tokens
from tf_actor.protocol.to_preparer import Prepare, ServedModel

_BYTES_PER_TOKEN = 4  # without a tokenizer
_TOKENS_PER_IMAGE = 1000
_BLOCK_BYTES = 256
_MAX_BLOCKS = 4096


class _Anything(Struct):
    stream: bool | None = None


class Measurer:
    """Its answer is msgpack: a `Demand`, whether the count is exact, and whether the request wants a stream."""

    def __init__(self, served: ServedModel) -> None:
        self._tokenizer = PromptTokenizer(served) if served.folder else None

    def vocabulary(self) -> Vocabulary:
        return Vocabulary([], frozenset())

    def prepare(self, order: Prepare, body: bytes) -> Answered:
        try:
            request = PARSERS[order.dialect](body)
        except ApiError:  # perhaps for a field that only the backend knows
            return Answered(
                msgspec.msgpack.encode((Demand(len(body) // _BYTES_PER_TOKEN), False, _is_streamed(body)))
            )
        text = _as_bytes(request)
        count = self._count(request)
        tokens = (
            len(text) // _BYTES_PER_TOKEN + _TOKENS_PER_IMAGE * _image_count(request.prompt)
            if count is None
            else count
        )
        keys = _prefix_keys(order.tenant.cache_scope.encode() + request.cache_salt, text)
        demand = Demand(
            tokens,
            request.max_tokens and min(request.max_tokens, 2**31),
            keys,
            tokens * _BLOCK_BYTES / max(1, len(text)),
        )
        return Answered(msgspec.msgpack.encode((demand, count is not None, request.options.stream)))

    def _count(self, request: ParsedRequest) -> int | None:
        prompt, tokenizer = request.prompt, self._tokenizer
        if isinstance(prompt, list):
            return len(prompt)
        if tokenizer is None or _image_count(prompt):
            return None
        try:
            return len(
                tokenizer.encode_text(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
            )
        except PromptTooLongError as error:
            return error.tokens
        except ApiError:
            return None


def _image_count(prompt: Prompt) -> int:
    return len(prompt.images) if isinstance(prompt, Conversation) else 0


def _is_streamed(body: bytes) -> bool:
    try:
        return bool(decode(body, _Anything).stream)
    except ApiError:
        return False


def _as_bytes(request: ParsedRequest) -> bytes:
    """In the order of a prompt, so that a conversation's next turn begins as this one does."""
    match prompt := request.prompt:
        case Conversation():
            return b"".join(map(msgspec.json.encode, (*prompt.tools, *prompt.messages)))
        case str():
            return prompt.encode()
        case _:
            return pack_tokens(token % 2**31 for token in prompt)


def _prefix_keys(salt: bytes, text: bytes) -> tuple[bytes, ...]:
    digest, keys = blake2b(salt, digest_size=KEY_BYTES), []
    for end in range(_BLOCK_BYTES, min(len(text), _MAX_BLOCKS * _BLOCK_BYTES) + 1, _BLOCK_BYTES):
        digest.update(text[end - _BLOCK_BYTES : end])
        keys.append(digest.digest())
    return tuple(keys)
