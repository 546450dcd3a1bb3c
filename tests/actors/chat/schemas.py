"""Random schemas with values that follow them, and a judge of values that shares no code with the grammars."""

import re

TEXT, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
_TEXTS = ["", "a", 'é "b"\\', " two\n\nlines\n", "<b>x</b>"]
_LEAVES = [
    (TEXT, [*_TEXTS, "12", "None", "[1]", "true"]),
    (TEXT | {"minLength": 2, "maxLength": 500}, ["12", "<a>"]),
    (TEXT | {"maxLength": 1}, ["", "é"]),
    (TEXT | {"pattern": r"^\d{2}$|b"}, ["07", "abc"]),
    ({"enum": ["1", "on", "once"]}, ["1", "on", "once"]),
    ({"enum": ["on", 2, None]}, ["on", 2, None]),
    (INTEGER | {"minimum": 10}, [10, 345]),
    ({"type": "number"}, [-1.5, 2]),
    ({"type": "boolean"}, [True, False]),
    ({"const": True}, [True]),
    (TEXT | {"nullable": True}, [*_TEXTS, "12", None]),
    ({"type": ["integer", "string"], "minimum": 10}, [*_TEXTS, 12, "1.5"]),
    ({"anyOf": [TEXT, {"type": "array", "items": INTEGER}]}, [*_TEXTS, [1, 2], "{"]),
    ({"description": "Anything."}, [*_TEXTS, 1.5, None, False, [{"a": "b"}]]),
    ({"type": "array", "prefixItems": [INTEGER], "items": False, "minItems": 1}, [[1]]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1, "b c": 2}]),
]
_KEYS = "a", "ab", "B", "description", "x-y"
_CLASSES = {"string": str, "integer": int, "number": (int, float), "boolean": bool, "null": type(None)}
_CLASSES |= {"array": list, "object": dict}


def random_arguments(rng):
    """Returns a tool's schema, and arguments that follow it."""
    definitions = {}
    schema, value = _object(rng, definitions, 2)
    return schema | {"$defs": definitions}, value


def _object(rng, definitions, depth):
    parts = {key: _part(rng, definitions, depth) for key in rng.sample(_KEYS, rng.randint(1, 4))}
    required = [key for key in parts if rng.random() < 0.5]
    properties = {key: schema for key, (schema, _) in parts.items()}
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return schema, {key: value for key, (_, value) in parts.items() if key in required or rng.random() < 0.6}


def _part(rng, definitions, depth):
    kind = (
        rng.choice(["leaf", "leaf", "leaf", "object", "list", "reference", "optional"]) if depth else "leaf"
    )
    if kind == "leaf":
        schema, values = rng.choice(_LEAVES)
        return schema, rng.choice(values)
    schema, value = (_object if kind == "object" else _part)(rng, definitions, depth - 1)
    if kind == "list":
        least = rng.randint(0, 2)
        bounds = {"minItems": least, "maxItems": least + 1}
        return {"type": "array", "items": schema} | bounds, [value] * rng.randint(least, least + 1)
    if kind == "reference":
        definitions[name := f"d{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, value
    if kind == "optional":
        return {"anyOf": [schema, NULL]}, None if value == "None" or rng.random() < 0.3 else value
    return schema, value


def follows(value, schema, root):
    if isinstance(schema, bool):
        return schema
    if value is None and schema.get("nullable"):
        return True
    if "$ref" in schema:
        return follows(value, root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    types = schema.get("type", [*_CLASSES])
    classes = [_CLASSES[name] for name in ([types] if isinstance(types, str) else types)]
    constants = [schema["const"]] if "const" in schema else schema.get("enum", [value])
    return (
        (bool in classes if isinstance(value, bool) else isinstance(value, tuple(classes)))
        and repr(value) in map(repr, constants)
        and any(follows(value, each, root) for each in schema.get("anyOf", [True]))
        and _has_right_shape(value, schema, root)
    )


def _has_right_shape(value, schema, root):
    if isinstance(value, str):
        fits = schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
        return fits and bool(re.search(schema.get("pattern", "").replace("$", r"\Z"), value, re.ASCII))
    if isinstance(value, list):
        items = schema.get("prefixItems", []) + [schema.get("items", True)] * len(value)
        fits = schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value))
        return fits and all(follows(each, item, root) for each, item in zip(value, items, strict=False))
    if isinstance(value, dict):
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        is_whole = value.keys() >= {*schema.get("required", ())}
        return is_whole and all(follows(each, listed.get(key, others), root) for key, each in value.items())
    return value is None or value >= schema.get("minimum", value)
