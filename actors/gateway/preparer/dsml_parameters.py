"""Takes a tool's schema apart for DSML, where each parameter is a tag that holds a bare string or JSON."""

import json
from typing import Any, NamedTuple
from urllib.parse import unquote

from tf_actor.actors.gateway.dialects.request import Json, Tool
from tf_actor.actors.gateway.errors import invalid
from tf_actor.actors.gateway.markup.dsml import DSML
from tf_actor.actors.gateway.preparer.grammar_terms import arguments_schema, json_rule, literal, text_without

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
_ACROSS_PARAMETERS = _COMBINING | {
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ON_STRINGS = _COMBINING | {"pattern", "format", "minLength", "maxLength"}
_ANY_STRING = text_without(DSML)
_MAX_COPIED_CHARS = 8 << 20  # each parameter with a reference carries a copy of its tool's schema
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
    schema = _target(root, root) if "properties" not in root and "$ref" in root else root
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not _are_strings(required):
        raise invalid("tools", f"cannot be enforced: `{tool.name}` has malformed `properties` or `required`")
    if tool.strict and (keywords := _ACROSS_PARAMETERS & schema.keys()):
        raise invalid("tools", f"cannot be enforced: `{min(keywords)}` is at the top of `{tool.name}`")
    others = schema.get("additionalProperties", True)
    listed = properties | {key: others for key in required if key not in properties}
    if sum(map(_has_reference, listed.values())) * len(json.dumps(root)) > _MAX_COPIED_CHARS:
        raise invalid("tools", f"cannot be enforced: `{tool.name}` has too many references")
    return Parameters(
        {
            key: _value(each, root, tool)
            for key, each in listed.items()
            if each is not False or key in required
        },
        set(required),
        None if others is False else _value(others, root, tool),
    )


def _value(schema: Any, root: Json, tool: Tool) -> Value:
    if not isinstance(schema, dict):
        schema = {} if schema is True else {"allOf": [schema]}  # llguidance then says what is wrong
    strings = _bare_strings(schema, root, _MAX_HOPS)
    if strings == [_ANY_STRING] and schema.get("type") == "string":
        return Value(strings, None)
    if _has_reference(schema):
        schema = {"allOf": [_rebased(schema)], "$defs": {"root": _rebased(root)}}
    return Value(strings, json_rule(schema, lenient=not tool.strict))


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


def _are_strings(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(each, str) for each in values)


def _target(schema: Json, root: Json) -> Json:
    """What its reference points to, or the schema itself if that cannot be told."""
    start, *steps = str(schema["$ref"]).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else schema


def _has_reference(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _rebased(value: Any) -> Any:
    """With its references pointing into `$defs/root`."""
    if isinstance(value, list):
        return [*map(_rebased, value)]
    if not isinstance(value, dict):
        return value
    rebased = {
        key: _rebased(each) for key, each in value.items() if key != "$id" or not isinstance(each, str)
    }
    if isinstance(reference := value.get("$ref"), str) and reference.partition("/")[0] == "#":
        rebased["$ref"] = f"#/$defs/root{reference[1:]}"
    return rebased
