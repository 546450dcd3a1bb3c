"""The pieces that every format's grammar is written from."""

import json

from llguidance import LLMatcher

from tf_actor.actors.chat.request import Conversation, Json, ParsedRequest, Tool

ANY_TEXT = "/(?s:.*)/"
# With free whitespace, a model that dislikes the schema can pad for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def callable_tools(request: ParsedRequest) -> list[Tool]:
    choice = request.tool_choice
    if not isinstance(request.prompt, Conversation) or choice.mode == "none":
        return []
    names = (choice.name,) if choice.name else choice.allowed
    return [tool for tool in request.prompt.tools if not names or tool.name in names]


def json_rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE})


def problem_with(schema: Json) -> str:
    """Why llguidance cannot take the schema, or nothing if it can."""
    first, *rest = LLMatcher.validate_grammar(f"start: {json_rule(schema)}").split("\n")
    cause = next((line for line in rest if line.startswith("error: ")), first)  # A pattern's comes last.
    return cause.removeprefix("error: ").rpartition("failed to compile JSON schema: ")[2]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(marker: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"
