"""Makes gpt-oss's template accept a conversation, and show it in full."""

import json
import re

from msgspec.structs import replace

from tf_actor.actors.chat.history.tool_turns import showing_preamble, with_references_described
from tf_actor.actors.chat.request import Conversation, Json, ReplySchema, Tool

_QUOTED_RESULT = re.compile(r"(?<=message\.content)\s*\|\s*tojson\b")
_CALL = re.compile(r"""(\{\{-?\s*["'])?<\|start\|>assistant to=""")
_PREAMBLE = '"<|start|>assistant<|channel|>commentary<|message|>" + message.preamble + "<|end|>"'
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "high": "high", "xhigh": "high", "max": "high"}


def mend(source: str) -> str:
    """The template expects objects, and would quote and escape a result that is text. Harmony does not."""
    return (
        showing_preamble(_QUOTED_RESULT.sub("", source), _CALL, _PREAMBLE) if _CALL.search(source) else source
    )


def adapt(conversation: Conversation) -> Conversation:
    turns = [*map(_with_thinking, conversation.messages)]
    return replace(
        conversation,
        messages=_with_response_format(turns, conversation.reply_schema),
        tools=tuple(map(_printable, conversation.tools)),
        template_options=_with_known_effort(conversation.template_options),
    )


def _with_known_effort(options: Json) -> Json:
    """The model knows three levels, and cannot be told not to think."""
    asked = options.get("reasoning_effort", "none" if options.get("enable_thinking") is False else "medium")
    return options | {"reasoning_effort": _EFFORTS.get(str(asked), "medium")}


def _with_thinking(turn: Json) -> Json:
    return turn | {"thinking": turn["reasoning_content"]} if turn.get("reasoning_content") else turn


def _with_response_format(turns: list[Json], reply: ReplySchema | None) -> list[Json]:
    if reply is None:
        return turns
    comment = "".join(f"// {line}\n" for line in (reply.description or "").splitlines())
    schema = json.dumps(reply.schema, ensure_ascii=False)
    section = f"# Response Formats\n\n## {reply.name or 'response'}\n\n{comment}{schema}"
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": section}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{section}"}, *turns[1:]]


def _printable(tool: Tool) -> Tool:
    """The template adds descriptions and some defaults to strings, and fails on anything else."""
    parameters = tool.parameters
    if parameters and isinstance(properties := parameters.get("properties"), dict):
        printable = {name: _with_text_default(schema) for name, schema in properties.items()}
        parameters = parameters | {"properties": printable}
    return replace(tool, description=with_references_described(tool).description or "", parameters=parameters)


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    is_added = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)} if is_added else schema
