"""Brings a JSON schema into a plain form, in which any part can be rewritten without breaking a reference.

A plain schema has no annotations, and each of its references names an entry of the root's `$defs`.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin

from tf_actor.actors.chat.request import Json

COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}

_DEFINITIONS = "#/$defs/"
_BASE = "https://schema.invalid/"  # It is never fetched. Relative ids need something to be relative to.

_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_ASSERTIONS = {
    *_HOLD_SCHEMAS,
    *_HOLD_NAMED_SCHEMAS,
    *("$ref", "$dynamicRef", "$recursiveRef", "type", "nullable", "enum", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "minProperties", "maxProperties", "dependentRequired"),
}


def plain(schema: Json) -> Json:
    return _References(schema).plain()


def target_of(schema: Any, definitions: Json) -> Json | None:
    """What a part of a plain schema refers to, if that is an object."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    target = definitions.get(reference.removeprefix(_DEFINITIONS)) if isinstance(reference, str) else None
    return target if isinstance(target, dict) else None


def as_object(schema: Any) -> Json:
    """A schema may also be true or false. What is no schema at all allows any value."""
    return schema if isinstance(schema, dict) else {"enum": []} if schema is False else {}


def with_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Applies `change` to each schema directly inside it."""

    def changed(keyword: str, value: Any) -> Any:
        if keyword in _HOLD_SCHEMAS:
            return [*map(change, value)] if isinstance(value, list) else change(value)
        if (keyword in _HOLD_NAMED_SCHEMAS or keyword == "$defs") and isinstance(value, dict):
            return {name: change(each) for name, each in value.items()}
        return value

    return {keyword: changed(keyword, value) for keyword, value in schema.items()}


def with_each_part(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to every object in it that is a schema, the innermost first."""
    if not isinstance(schema, dict):
        return schema
    return change(with_children(schema, lambda child: with_each_part(child, change)))


class _References:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._by_address: Json = {_BASE: root}
        self._bases: dict[int, str] = {}
        """By the `id` of each object: the address that its references are relative to."""
        self._numbers: dict[int, int] = {}
        self._targets: list[Any] = []
        self._index(root, _BASE)

    def plain(self) -> Json:
        root = self._copy(self._root)
        definitions = {}
        for number, target in enumerate(self._targets):  # Copying one can add more.
            definitions[f"target{number}"] = self._copy(target)
        return dict(root | {"$defs": definitions} if definitions else root)

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(own := value.get("$id", value.get("id")), str):
                address = _joined(base, own)
                self._by_address.setdefault(address.removesuffix("#"), value)
                base = address.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._by_address.setdefault(f"{base}#{anchor}", value)
            self._bases[id(value)] = base
            value = [*value.values()]
        for member in value if isinstance(value, list) else ():
            self._index(member, base)

    def _copy(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = with_children({key: value for key, value in schema.items() if key in _ASSERTIONS}, self._copy)
        if isinstance(reference := schema.get("$ref"), str):
            copy["$ref"] = self._renamed(reference, self._bases[id(schema)])
        return copy

    def _renamed(self, reference: str, base: str) -> str:
        """One that points nowhere stays as it is, and llguidance then says so."""
        target = self._find(_joined(base, reference))
        if target is None:
            target = self._find(_joined(_BASE, reference))  # Generators put an `id` on parts as a mere label.
        if target is None:
            return reference
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append({} if target is True else {"not": {}} if target is False else target)
        return f"{_DEFINITIONS}target{self._numbers[id(target)]}"

    def _find(self, address: str) -> Any:
        document, _, fragment = address.partition("#")
        anchor, *steps = unquote(fragment).split("/")
        target = self._by_address.get(f"{document}#{anchor}" if anchor else document)
        for step in steps:
            if isinstance(target, list):
                target = {str(index): member for index, member in enumerate(target)}
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        return target


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base such as a URN.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
