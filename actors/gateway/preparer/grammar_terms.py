"""The pieces that every format's grammar is written from."""

import json

from tf_actor.actors.gateway.dialects.request import Conversation, Json, ParsedRequest, Tool

ANY_TEXT = "/(?s:.*)/"
# With free whitespace, a model that dislikes the schema can pad for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "minProperties", "unevaluatedProperties"}


def callable_tools(request: ParsedRequest) -> list[Tool]:
    choice = request.tool_choice
    if not isinstance(request.prompt, Conversation) or choice.mode == "none":
        return []
    return [tool for tool in request.prompt.tools if choice.name in (None, tool.name)]


def arguments_rules(request: ParsedRequest) -> list[str]:
    """`arguments_0` and so on, one for each callable tool."""
    must_call = request.tool_choice.mode == "required"
    tools = callable_tools(request)
    return [f"arguments_{index}: {_arguments_rule(tool, must_call)}" for index, tool in enumerate(tools)]


def _arguments_rule(tool: Tool, must_call: bool) -> str:
    if not (tool.strict or must_call):
        return json_rule({"type": "object"})
    # A tool that is not strict may use keywords that llguidance lacks. They are then left to the model.
    return json_rule(arguments_schema(tool, must_call), lenient=not tool.strict)


def arguments_schema(tool: Tool, must_call: bool) -> Json:
    if not (tool.strict or must_call):
        return {"type": "object"}
    schema = _closed(tool.parameters) if tool.parameters else {"additionalProperties": False}
    return {"type": "object"} | schema


def _closed(schema: Json) -> Json:
    """Clients leave `additionalProperties` out, yet their functions take only the arguments that they list."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or _ADDS_PROPERTIES & schema.keys():
        return schema
    lists_all = all(isinstance(name, str) and name in properties for name in required)
    return {"additionalProperties": False} | schema if lists_all else schema


def json_rule(schema: Json, lenient: bool = False) -> str:
    options = _ONE_LINE | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(marker: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"
