"""Takes a tool's schema apart for DSML, where each parameter is a tag that holds a bare string or JSON."""

from typing import Any, NamedTuple

from tf_actor.actors.chat.formats.deepseek.parser import DSML
from tf_actor.actors.chat.grammars.terms import literal, text_without
from tf_actor.actors.chat.request import Json, Tool
from tf_actor.actors.chat.schemas.enforcing import arguments_schema, can_stand_alone, standing_alone
from tf_actor.actors.chat.schemas.references import target_of
from tf_actor.actors.chat.schemas.rules import json_rule, problem_with
from tf_actor.actors.http.errors import invalid

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
_ACROSS_PARAMETERS = _COMBINING | {
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ON_STRINGS = _COMBINING | {"pattern", "format", "minLength", "maxLength"}
_ANY_STRING = text_without(DSML)
_MAX_HOPS = 2  # enough for an optional reference


class Value(NamedTuple):
    strings: list[str]
    """Patterns of the strings that may stand bare. Any other string is written as JSON."""
    json: str | None
    """The rule for it as JSON, unless bare strings are all that it can be."""


class Parameters(NamedTuple):
    listed: dict[str, Value]
    required: set[str]
    others: Value | None


def parameters_of(tool: Tool, must_call: bool) -> Parameters:
    root = arguments_schema(tool, must_call)
    schema = root if "properties" in root else _target(root, root) or root
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if tool.strict and (keywords := _ACROSS_PARAMETERS & schema.keys()):
        raise invalid("tools", f"cannot be enforced: `{min(keywords)}` is at the top of `{tool.name}`")
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    listed = properties | {key: others for key in required if key not in properties}
    if not can_stand_alone(listed, root):
        if tool.strict:
            raise invalid("tools", f"cannot be enforced: `{tool.name}` has too many references")
        listed = dict.fromkeys(listed, True)
    return Parameters(
        {
            key: _value(each, root)
            for key, each in listed.items()
            if key in required or not _is_barred(each, root)
        },
        set(required),
        None if _is_barred(others, root) else _value(others, root),
    )


def _is_barred(schema: Json | bool, root: Json) -> bool:
    """llguidance has taken the whole, so it refuses a part only if no value follows that."""
    return not schema if isinstance(schema, bool) else bool(problem_with(standing_alone(schema, root)))


def _value(schema: Json | bool, root: Json) -> Value:
    if isinstance(schema, bool):
        schema = {} if schema else {"enum": []}
    strings = _bare_strings(schema, root, _MAX_HOPS)
    if strings == [_ANY_STRING] and schema.get("type") == "string":
        return Value(strings, None)
    return Value(strings, json_rule(standing_alone(schema, root)))


def _bare_strings(schema: Any, root: Json, hops: int) -> list[str]:
    if not isinstance(schema, dict) or not _allows_string(schema.get("type", "string")):
        return []
    keywords = _ON_STRINGS & schema.keys()
    if keywords == {"$ref"} and hops:
        return _bare_strings(_target(schema, root), root, hops - 1)
    if keywords == {"anyOf"} and hops and isinstance(schema["anyOf"], list):
        return [pattern for each in schema["anyOf"] for pattern in _bare_strings(each, root, hops - 1)]
    if keywords in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        return [literal(each) for each in values if isinstance(each, str)] if isinstance(values, list) else []
    return _of_length(schema) if keywords <= {"minLength", "maxLength"} else []


def _of_length(schema: Json) -> list[str]:
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if type(least) is not int or not (most is None or type(most) is int):
        return []
    if (least, most) == (0, None):
        return [_ANY_STRING]
    # Counting and looking for the marker at once passes llguidance's limits, so this bars its first character.
    return [f"/[^{DSML[0]}]{{{least},{'' if most is None else most}}}/"]


def _allows_string(types: Any) -> bool:
    return "string" in (types if isinstance(types, list) else [types])


def _target(schema: Json, root: Json) -> Json | None:
    return target_of(schema, root.get("$defs", {}))
