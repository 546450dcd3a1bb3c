"""Replies of OpenAI's Responses API."""

import time
from collections.abc import Iterator

import msgspec

from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.transcript import Usage
from tf_actor.actors.dialects.blocks import Block, BlockReply, named_event
from tf_actor.actors.dialects.call_items import call_item, is_built_in
from tf_actor.actors.dialects.reply import progress_comment
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.messages.from_preparer import ClientTool, ReplyOptions, Vocabulary
from tf_actor.protocol.messages.to_gateway import Progress

_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
_CALL_EVENTS = {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}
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
        self._client_tools = options.client_tools
        reflected = msgspec.json.decode(options.reflected, type=dict[str, msgspec.Raw])
        self._envelope = {
            "id": id,
            "created_at": options.created or int(time.time()),
            "model": model,
            **_DEFAULT_FIELDS,
            **reflected,
        }

    def stream_start(self) -> bytes:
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

    def whole(self, usage: Usage) -> Iterator[bytes]:
        yield msgspec.json.encode(self._finished(usage))

    def _opening(self, block: Block) -> bytes:
        if self._waits_for_end(block):
            return b""
        added = self._item_event("added", block, "in_progress")
        if block.kind == "call":
            return added
        return added + self._event("content_part.added", {**_address(block), "part": _content_part(block)})

    def _delta(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._text_event(block, "delta", {"delta": text})
        return b"" if self._waits_for_end(block) else self._call_event(block, "delta", {"delta": text})

    def _closing(self, block: Block) -> bytes:
        if self._waits_for_end(block):
            events = self._item_event("added", block, "in_progress")
        elif block.kind == "call":
            tool = self._tool(block)
            fields: Json = {"name": tool.name, "arguments": block.text}
            events = self._call_event(
                block, "done", {"input": block.text} if tool.kind == "custom" else fields
            )
        else:
            events = self._text_event(block, "done", {"text": block.text})
            events += self._event("content_part.done", {**_address(block), "part": _content_part(block)})
        return events + self._item_event("done", block, self._status_of(block))

    def _tool(self, block: Block) -> ClientTool:
        return self._client_tools.get(block.name) or ClientTool(block.name)

    def _waits_for_end(self, block: Block) -> bool:
        """Only whole arguments show whether they fit a built-in tool's item."""
        return block.kind == "call" and is_built_in(self._tool(block))

    def _item(self, block: Block, status: str) -> Json:
        if block.kind == "call":
            return call_item(self._tool(block), block.id, block.text, status)
        return _text_item(block, status)

    def _status_of(self, block: Block) -> str:
        return "incomplete" if self._is_cut(block) else "completed"

    def _finished(self, usage: Usage) -> Json:
        output = [self._item(block, self._status_of(block)) for block in self._blocks]
        response = {
            **self._envelope,
            "status": self._status_of(self._blocks[-1]),
            "output": output,
            "usage": _usage(usage),
        }
        if response["status"] == "completed":
            return response | {"completed_at": int(time.time())}
        is_out_of_tokens = self._ending is not None and self._ending.reason == "length"
        return response | {
            "incomplete_details": {"reason": "max_output_tokens" if is_out_of_tokens else None}
        }

    def _status_event(self, name: str, **fields: object) -> bytes:
        return self._event(
            name, {"response": {**self._envelope, "status": "in_progress", "output": [], **fields}}
        )

    def _item_event(self, phase: str, block: Block, status: str) -> bytes:
        return self._event(
            f"output_item.{phase}", {"output_index": block.index, "item": self._item(block, status)}
        )

    def _call_event(self, block: Block, phase: str, fields: Json) -> bytes:
        item = call_item(self._tool(block), block.id, "", "in_progress")
        address = {"item_id": item["id"], "output_index": block.index}
        return self._event(f"{_CALL_EVENTS[item['type']]}.{phase}", address | fields)

    def _text_event(self, block: Block, phase: str, fields: Json) -> bytes:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._event(f"{_TEXT_EVENTS[block.kind]}.{phase}", _address(block) | fields | logprobs)

    def _event(self, name: str, fields: Json) -> bytes:
        self.events_numbered += 1
        return named_event(f"response.{name}", {"sequence_number": self.events_numbered - 1, **fields})


def _address(block: Block) -> Json:
    return {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index, "content_index": 0}


def _text_item(block: Block, status: str) -> Json:
    item: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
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
