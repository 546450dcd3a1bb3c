"""The grammar of Gemma's calls, which writes a schema's values as the template would print them.

llguidance enforces a schema only as JSON, so objects, lists and strings are written out here. A part that is too
intricate for that is left as JSON, which the parser reads too.
"""

import json
import re
from typing import Any

from tf_actor.actors.chat.formats.gemma.parser import CALL, CALL_END, CALL_START, QUOTE, ROLE, TURN
from tf_actor.actors.chat.grammars.terms import ReplySpec, Rules, literal, text_without
from tf_actor.actors.chat.grammars.text import marked_calls, marked_grammar
from tf_actor.actors.chat.grammars.values import allowed_words, json_of_types, string_terminal, unlisted_key
from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.schemas.enforcing import arguments_schema, has_few_references, is_barred
from tf_actor.actors.chat.schemas.parameters import ACROSS_PROPERTIES
from tf_actor.actors.chat.schemas.references import COMBINING, as_object, target_of
from tf_actor.actors.chat.schemas.rewrites import without
from tf_actor.actors.chat.schemas.rules import json_rule
from tf_actor.actors.chat.schemas.strings import strings_of
from tf_actor.actors.chat.schemas.types import ANY_TYPE, TypeFinder

_BARE_KEY = r"""[^\s:,{}<\x22']([^:{}<]*[^\s:{}<])?"""
_ACROSS_ITEMS = {"prefixItems", "additionalItems", "unevaluatedItems", "contains", "uniqueItems"}
_MAX_DEPTH = 24  # llguidance compiles rules by recursion, and a long chain of them overflows its stack.
_MAX_COUNTED_ITEMS = 4096

Members = tuple[str, bool]
"""The rule for one or more members of an object, and whether any of them is required."""


def gemma_rules(spec: ReplySpec) -> list[str]:
    """The model may have to open its own turn, as the parser expects."""
    may_open = spec.markup.reasoning == "optional" and spec.spell(TURN) != literal(TURN)
    header = f"{spec.spell(TURN)} {literal(ROLE)}" if may_open else ""
    return marked_grammar(CALL_START, _call_rules, spec, header=header)


def _call_rules(spec: ReplySpec) -> list[str]:
    rules = Rules()
    calls, definitions = [], []
    for index, tool in enumerate(spec.request.callable_tools):
        values = _Values(spec, rules, arguments_schema(tool, spec.request.must_call), f"tool_{index}")
        calls.append(f"{literal(CALL + tool.name)} {values.arguments()}")
        definitions += values.definitions
    call = f"call {spec.spell(CALL_END)}"
    return [
        f"call: {' | '.join(calls)}",
        *marked_calls(spec, CALL_START, call, f"{spec.spell(CALL_START)} {call}"),
        f"NO_QUOTE: {text_without(QUOTE)}",
        *definitions,
        *rules,
    ]


class _Values:
    """Writes the rules for the parts of one plain schema."""

    def __init__(self, spec: ReplySpec, rules: Rules, root: Json, prefix: str) -> None:
        self.definitions: list[str] = []
        self._quote, self._named = spec.spell(QUOTE), rules.named
        self._root, self._prefix, self._types = root, prefix, TypeFinder(root).types
        self._names: dict[str, str | None] = {}

    def arguments(self) -> str:
        rule = self._value(without(self._root, "$defs"), 0) if has_few_references(self._root) else None
        return rule or self._named("json", json_rule(self._root))

    def _value(self, schema: Any, depth: int) -> str | None:
        """Returns the name of its rule, or None if no value follows it."""
        schema = as_object(schema)
        if (key := json.dumps(schema)) not in self._names:
            name = None if is_barred(schema, self._root) else f"{self._prefix}_value_{len(self._names)}"
            self._names[key] = name  # It may hold itself.
            if name:
                forms = self._forms(schema, depth + 1) if depth < _MAX_DEPTH else []
                self.definitions.append(f"{name}: {' | '.join(forms or self._as_json(schema, *ANY_TYPE))}")
        return self._names[key]

    def _forms(self, schema: Json, depth: int) -> list[str]:
        if (choices := self._choices(schema)) is not None:
            return [*filter(None, (self._value(each, depth) for each in choices))]
        types = self._types(schema)
        forms = allowed_words(schema, types, self._root) + self._as_json(
            schema, *types & {"integer", "number"}
        )
        if "string" in types:
            forms += self._strings(schema)
        if "object" in types:
            is_plain = not (COMBINING | ACROSS_PROPERTIES) & schema.keys()
            forms += self._object(schema, depth) if is_plain else self._as_json(schema, "object")
        if "array" in types:
            forms += self._list(schema, depth) if _is_plain_list(schema) else self._as_json(schema, "array")
        return forms

    def _choices(self, schema: Json) -> list[Json] | None:
        """Returns what it is the union of, if it is nothing else but for its type."""
        match [*without(schema, "type").items()]:
            case [("anyOf" | "oneOf", members)] | [("allOf", [_] as members)]:
                choices = [*map(as_object, members)]
            case [("$ref", _)] if (target := target_of(schema, self._root.get("$defs", {}))) is not None:
                choices = [target]
            case _:
                return None
        if "type" not in schema:
            return choices
        agrees = all(each.get("type", schema["type"]) == schema["type"] for each in choices)
        return [each | {"type": schema["type"]} for each in choices] if agrees else None

    def _as_json(self, schema: Json, *types: str) -> list[str]:
        return [self._named("json", rule) for rule in json_of_types(schema, types, self._root)]

    def _strings(self, schema: Json) -> list[str]:
        if (forms := strings_of(schema, self._root)) is None:
            return self._as_json(schema, "string")
        return [self._quoted(f"{string_terminal(forms)} & NO_QUOTE")] if forms else []

    def _quoted(self, terminal: str) -> str:
        # The lexer never goes back, so text includes the marker that ends it.
        if self._quote == literal(QUOTE):
            return f"{self._quote} {self._named('STRING', f'({terminal}) {self._quote}')}"
        return f"{self._quote} {self._named('STRING', terminal)} {self._quote}"

    def _object(self, schema: Json, depth: int) -> list[str]:
        """Keys come in the template's order, which the model has learnt and the next prompt will show."""
        required, others = set(schema.get("required", ())), schema.get("additionalProperties", True)
        listed = dict.fromkeys(schema.get("required", ()), others) | schema.get("properties", {})
        members: list[Members] = []
        for key in sorted(listed, key=str.lower):
            if value := self._value(listed[key], depth):
                members.append((f"{self._key(key)} {value}", key in required))
            elif key in required:
                return []
        if value := self._value(others, depth):
            other = f"""{self._named("KEY", f'{unlisted_key(f"/{_BARE_KEY}/", listed)} ":"')} {value}"""
            members.append((f'{other} ("," {other})*', False))
        if not members:
            return ['"{" "}"']
        rule, is_required = self._joined(members)
        return [f'"{{" ({rule}){"" if is_required else "?"} "}}"']

    def _key(self, key: str) -> str:
        return literal(f"{key}:") if re.fullmatch(_BARE_KEY, key) else f'{self._quoted(literal(key))} ":"'

    def _joined(self, members: list[Members]) -> Members:
        """Commas go between those that are present. Halving keeps the rules few and shallow."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        (first, needs_first), (second, needs_second) = (
            self._joined(members[:half]),
            self._joined(members[half:]),
        )
        body = f'{first} ("," {second}){"" if needs_second else "?"}' + (
            "" if needs_first else f" | {second}"
        )
        return self._named("members", body), needs_first or needs_second

    def _list(self, schema: Json, depth: int) -> list[str]:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        item = self._value(schema.get("items", True), depth)
        if item is None or most == 0 or (most is not None and most < least):
            return [] if least else ['"[" "]"']
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){count}'
        return [f'"[" ({items}){"" if least else "?"} "]"']


def _is_plain_list(schema: Json) -> bool:
    if (COMBINING | _ACROSS_ITEMS) & schema.keys() or isinstance(schema.get("items"), list):
        return False
    return bool(max(schema.get("minItems", 0), schema.get("maxItems", 0)) <= _MAX_COUNTED_ITEMS)
