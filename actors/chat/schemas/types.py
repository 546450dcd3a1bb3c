"""Which JSON types a schema allows. It takes any schema that a client sends, and does not need llguidance."""

from collections.abc import Iterator
from typing import Any

from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.schemas.references import as_object, plain, target_of

Types = frozenset[str]
"""Where it holds `number` it holds `integer` too."""

ANY_TYPE: Types = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})

_NUMBERS = frozenset({"number", "integer"})
_OF_PYTHON = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_OF_PYTHON |= {"nonetype": "null", "dict": "object", "list": "array"}
_IMPLIED = {
    **dict.fromkeys(("properties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("pattern", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
}
_MAX_DEPTH = 32


def types_of_properties(schema: Json) -> dict[str, Types]:
    """The key "" stands for the properties that it does not list."""
    root = plain(schema)
    finder, found = TypeFinder(root), dict[str, Types]()
    for part in finder.branches(root):
        properties = as_object(part.get("properties"))
        if isinstance(others := part.get("additionalProperties"), dict) and "patternProperties" not in part:
            properties = {"": others} | properties
        for key, each in properties.items():
            types, earlier = finder.likely_types(each), found.get(key, ANY_TYPE)
            found[key] = earlier & types if ANY_TYPE in (earlier, types) else earlier | types
    return found


class TypeFinder:
    """It is for the parts of one plain schema."""

    def __init__(self, root: Json) -> None:
        self._definitions = root.get("$defs", {})
        self._of_target: dict[int, Types] = {}

    def likely_types(self, schema: Any) -> Types:
        """Without a type, a keyword such as `items` still shows what its author meant."""
        types = self.types(schema)
        if types == ANY_TYPE:
            types = _named([_IMPLIED[keyword] for keyword in as_object(schema) if keyword in _IMPLIED])
        return types or ANY_TYPE

    def types(self, schema: Any, depth: int = 0) -> Types:
        """No value of another type follows the schema."""
        if depth > _MAX_DEPTH:
            return ANY_TYPE
        schema = as_object(schema)
        types = _named(schema.get("type")) or ANY_TYPE
        if isinstance(constants := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            types &= _named([type(each).__name__ for each in constants])
        for members in filter(None, (_members(schema, "anyOf"), _members(schema, "oneOf"))):
            types &= Types().union(*(self.types(each, depth + 1) for each in members))
        types = types.intersection(*(self.types(each, depth + 1) for each in _members(schema, "allOf")))
        if (target := target_of(schema, self._definitions)) is not None:
            types &= self._target_types(target, depth + 1)
        return types | {"null"} if schema.get("nullable") is True else types

    def branches(self, schema: Json) -> Iterator[Json]:
        """Yields it, and each schema that it refers to or combines."""
        parts, seen = [schema], set[int]()
        for part in parts:  # The list grows.
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                parts += [each for keyword in ("allOf", "anyOf", "oneOf") for each in _members(part, keyword)]
                parts += filter(None, [target_of(part, self._definitions)])
                yield part

    def _target_types(self, target: Json, depth: int) -> Types:
        if id(target) not in self._of_target:
            self._of_target[id(target)] = ANY_TYPE  # for a reference back to it
            self._of_target[id(target)] = self.types(target, depth)
        return self._of_target[id(target)]


def _members(schema: Json, keyword: str) -> list[Any]:
    return members if isinstance(members := schema.get(keyword), list) else []


def _named(names: Any) -> Types:
    """Clients also write `STRING`, as Google's API does, or `str`."""
    lowered = (str(name).lower() for name in (names if isinstance(names, list) else [names]))
    types = ANY_TYPE & {_OF_PYTHON.get(name, name) for name in lowered}
    return types | _NUMBERS if "number" in types else types
