"""Replies of OpenAI's Responses API."""

import time

import msgspec

from tf_actor.actors.gateway.dialects.blocks import Block, BlockReply, named_event
from tf_actor.actors.gateway.dialects.reply import progress_comment
from tf_actor.actors.gateway.dialects.request import Json
from tf_actor.actors.gateway.errors import ApiError
from tf_actor.actors.gateway.transcript import Ending, Usage
from tf_actor.protocol.from_preparer import ReplyOptions, Vocabulary
from tf_actor.protocol.to_gateway import Progress

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_DEFAULT_FIELDS: Json = {
    "object": "response",
    "background": False,
    "completed_at": None,
    "error": None,
    "incomplete_details": None,
    "max_tool_calls": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "service_tier": "default",
    "store": False,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
    "usage": None,
}


class ResponsesReply(BlockReply):
    def __init__(self, id: str, model: str, options: ReplyOptions, vocabulary: Vocabulary) -> None:
        super().__init__(id)
        reflected = msgspec.json.decode(options.reflected, type=dict[str, msgspec.Raw])
        self._envelope = {
            "id": id,
            "created_at": options.created or int(time.time()),
            "model": model,
            **_DEFAULT_FIELDS,
            **reflected,
        }

    def stream_start(self, prompt_length: int) -> bytes:
        return self._status_event("created") + self._status_event("in_progress")

    def stream_refusal(self, error: ApiError) -> bytes | None:
        """Agents shorten their history only when this error comes in the stream."""
        if error.code != "context_length_exceeded":
            return None
        return self._status_event("created") + self.stream_error(error)

    def stream_end(self, usage: Usage) -> bytes:
        response = self._finished(usage)
        return self._event(response["status"], {"response": response})

    def stream_error(self, error: ApiError) -> bytes:
        code = error.code if error.status < 500 else "server_error"
        return self._status_event("failed", status="failed", error={"code": code, "message": error.message})

    def heartbeat(self, progress: Progress | None) -> bytes:
        return progress_comment(None if self._has_token else progress) + self._status_event("in_progress")

    def whole(self, ending: Ending, usage: Usage) -> bytes:
        return msgspec.json.encode(self._finished(usage))

    def _opening(self, block: Block) -> bytes:
        added = self._event(
            "output_item.added", {"output_index": block.index, "item": _item(block, "in_progress")}
        )
        if block.kind == "call":
            return added
        return added + self._event("content_part.added", {**_address(block), "part": _content_part(block)})

    def _delta(self, block: Block, text: str) -> bytes:
        return self._text_event(block, "delta", {"delta": text})

    def _closing(self, block: Block) -> bytes:
        if block.kind == "call":
            events = self._text_event(block, "done", {"name": block.name, "arguments": block.text})
        else:
            events = self._text_event(block, "done", {"text": block.text})
            events += self._event("content_part.done", {**_address(block), "part": _content_part(block)})
        item = _item(block, self._status_of(block))
        return events + self._event("output_item.done", {"output_index": block.index, "item": item})

    def _status_of(self, block: Block) -> str:
        is_cut = self._ending is not None and self._ending.reason != "stop" and block is self._blocks[-1]
        return "incomplete" if is_cut else "completed"

    def _finished(self, usage: Usage) -> Json:
        output = [_item(block, self._status_of(block)) for block in self._blocks]
        response = {
            **self._envelope,
            "status": output[-1]["status"],
            "output": output,
            "usage": _usage(usage),
        }
        if response["status"] == "completed":
            return response | {"completed_at": int(time.time())}
        is_out_of_tokens = self._ending == Ending("length")
        return response | {
            "incomplete_details": {"reason": "max_output_tokens" if is_out_of_tokens else None}
        }

    def _status_event(self, name: str, **fields: object) -> bytes:
        return self._event(
            name, {"response": {**self._envelope, "status": "in_progress", "output": [], **fields}}
        )

    def _text_event(self, block: Block, phase: str, fields: Json) -> bytes:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._event(f"{_TEXT_EVENTS[block.kind]}.{phase}", _address(block) | fields | logprobs)

    def _event(self, name: str, fields: Json) -> bytes:
        self.events_numbered += 1
        return named_event(f"response.{name}", {"sequence_number": self.events_numbered - 1, **fields})


def _address(block: Block) -> Json:
    address: Json = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return address if block.kind == "call" else address | {"content_index": 0}


def _item(block: Block, status: str) -> Json:
    item: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call", **call}
    content = [] if status == "in_progress" else [_content_part(block)]
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": content}
    return item | {"type": "message", "role": "assistant", "content": content}


def _content_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
