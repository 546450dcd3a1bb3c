"""Replies of Anthropic's Messages API."""

from collections.abc import Iterator

import msgspec

from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.transcript import Usage
from tf_actor.actors.dialects.blocks import Block, BlockReply, named_event
from tf_actor.actors.dialects.reply import data_event, progress_comment
from tf_actor.actors.http.errors import ApiError, anthropic_error
from tf_actor.protocol.messages.from_preparer import ReplyOptions, Vocabulary
from tf_actor.protocol.messages.to_gateway import Progress

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Anthropic's schema requires these, and lets them be null.
_UNUSED_STOP: Json = {"stop_details": None, "container": None}
_UNUSED_USAGE: Json = {"cache_creation": None, "inference_geo": None, "service_tier": None}
# An engine that resumes a stream has another cache. Nulls leave the counts of `message_start` standing.
_AS_AT_START: Json = dict.fromkeys(("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"))


class MessagesReply(BlockReply):
    def __init__(self, id: str, model: str, options: ReplyOptions, vocabulary: Vocabulary) -> None:
        super().__init__(id)
        self._envelope: Json = {"id": id, "type": "message", "role": "assistant", "model": model}
        self._is_resumed = False

    def stream_prompt_usage(self, usage: Usage) -> bytes:
        """`message_start` waits for this: gateways bill by its counts, and add those of `message_delta`."""
        self._is_resumed = self._has_token
        if self._is_resumed:
            return b""
        return named_event("message_start", {"message": self._message(Usage(usage.prompt, usage.cached, 0))})

    def stream_end(self, usage: Usage) -> bytes:
        counts = _usage(usage) | (_AS_AT_START if self._is_resumed else {})
        delta = named_event("message_delta", {"delta": self._stop(), "usage": counts})
        return delta + named_event("message_stop", {})

    def stream_error(self, error: ApiError) -> bytes:
        return b"event: error\n" + data_event(anthropic_error(error))

    def heartbeat(self, progress: Progress | None) -> bytes:
        return progress_comment(None if self._has_token else progress) + named_event("ping", {})

    def whole(self, usage: Usage) -> Iterator[bytes]:
        yield msgspec.json.encode(self._message(usage))

    def _opening(self, block: Block) -> bytes:
        return named_event(
            "content_block_start", {"index": block.index, "content_block": _describe(block, is_whole=False)}
        )

    def _delta(self, block: Block, text: str) -> bytes:
        type, field = _DELTAS[block.kind]
        return named_event(
            "content_block_delta", {"index": block.index, "delta": {"type": type, field: text}}
        )

    def _closing(self, block: Block) -> bytes:
        return named_event("content_block_stop", {"index": block.index})

    def _message(self, usage: Usage) -> Json:
        content = [_describe(block, is_whole=not self._is_cut(block)) for block in self._blocks]
        return {**self._envelope, "content": content, **self._stop(), "usage": _usage(usage) | _UNUSED_USAGE}

    def _stop(self) -> Json:
        ending, reason = self._ending, "end_turn"
        if ending is None:
            return {"stop_reason": None, "stop_sequence": None, **_UNUSED_STOP}
        if ending.reason == "length":
            reason = "model_context_window_exceeded" if ending.fills_context else "max_tokens"
        elif ending.reason == "stop" and any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        elif ending.stop_string is not None:
            reason = "stop_sequence"
        stop_sequence = ending.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence, **_UNUSED_STOP}


def _describe(block: Block, is_whole: bool) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text, "citations": None}
    call = {"id": f"toolu_{block.id}", "name": block.name, "input": _input(block.text, is_whole)}
    return {"type": "tool_use", **call, "caller": {"type": "direct"}}


def _input(arguments: str, is_whole: bool) -> object:
    """This API takes only an object. Malformed arguments are wrapped, so that they do not pass for none."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments} if is_whole else {}


def _usage(usage: Usage) -> Json:
    """Here, `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
        "server_tool_use": None,
    }
