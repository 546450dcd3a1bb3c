"""Says in llguidance's keywords what zod, pydantic and their like say in others.

No rewrite lets through a value that the schema forbids. One that does not apply leaves its keyword in place.
"""

import json
import math
import sys
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import product
from typing import Any

from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.schemas.patterns import equivalent_patterns
from tf_actor.actors.chat.schemas.references import target_of, with_each_part
from tf_actor.actors.chat.schemas.rules import problem_with

_HEX, _BASE64, _BASE64_URL = "[0-9a-fA-F]", "[A-Za-z0-9+/]", "[A-Za-z0-9_-]"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


_OWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_OTHER_FORMATS: dict[str, Json] = {
    **{name: {"format": "uri"} for name in ("url", "iri", "multi-host-uri")},
    **{f"uuid{n}": {"pattern": _uuid(str(n), "[89abAB]")} for n in range(1, 9)},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": {"pattern": f"^(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?$"},
    "base64url": {"pattern": f"^{_BASE64_URL}*={{0,2}}$"},
}
"""JSON Schema takes any further format for an annotation."""
_ZODS_DURATION = r"^P(?:(\d+W)|(?!.*W)"  # This starts a pattern that allows all that the format does.

_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits.
_LARGEST_COEFFICIENT = 2**32 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def rewritten(schema: Json) -> Json:
    """Takes a plain schema, and may change it."""
    definitions = schema.get("$defs", {})
    unions = partial(_tagged_union, definitions=definitions)
    # Unions change the definitions in place, so this precedes any copy of them.
    with_each_part(schema, unions)
    names = partial(_property_names, definitions=definitions)
    evaluated = partial(_unevaluated_properties, definitions=definitions)
    for rewrite in unions, _format, names, evaluated, _pattern, _bounds, _multiple, _trivia, _nullable:
        schema = with_each_part(schema, rewrite)
    return schema


def without(schema: Json, *keywords: str) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def also(schema: Json, *others: Json) -> Json:
    """The result allows the values that follow all of them."""
    if len(others) == 1 and not schema.keys() & others[0].keys():
        return schema | others[0]
    earlier = schema.get("allOf", [])
    return schema | {"allOf": [*earlier, *others]} if others and isinstance(earlier, list) else schema


def _trivia(schema: Json) -> Json:
    if schema.get("not") in ({}, True):
        return without(schema, "not") | {"enum": []}
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        return without(schema, "uniqueItems")
    return schema


def _nullable(schema: Json) -> Json:
    """This keyword is OpenAPI's."""
    if schema.get("nullable") is not True:
        return without(schema, "nullable")
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"anyOf": [without(schema, "nullable", "$defs"), {"type": "null"}]} | definitions


def _format(schema: Json) -> Json:
    name, pattern = schema.get("format"), schema.get("pattern")
    if not isinstance(name, str):
        return schema
    if name == "duration" and str(pattern).startswith(_ZODS_DURATION):
        return without(schema, "pattern")
    if name not in _OWN_FORMATS:
        return also(without(schema, "format"), {} if pattern else _OTHER_FORMATS.get(name, {}))
    # zod calls it a time if it has no offset, which the format demands.
    if name == "time" and pattern and problem_with({"type": "string", "format": name, "pattern": pattern}):
        return without(schema, "format")
    return schema


def _pattern(schema: Json) -> Json:
    if not isinstance(schema.get("pattern"), str):
        return schema
    first, *others = equivalent_patterns(schema["pattern"])
    return also(schema | {"pattern": first}, *({"pattern": other} for other in others))


def _bounds(schema: Json) -> Json:
    """Generators state the range of a whole type, such as a float's."""
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST_BOUND:
            is_any_float = sign * bound >= sys.float_info.max
            schema = without(schema, keyword) | ({} if is_any_float else {keyword: sign * _LARGEST_BOUND})
    return schema


def _multiple(schema: Json) -> Json:
    """llguidance finds a step's digits by multiplying a float by ten, which fails for 0.07 and many others.

    It does find the least common multiple of two steps exactly, such as that of 0.01 and 0.007.
    """
    step = schema.get("multipleOf")
    if not isinstance(step, float) or step <= 0 or _is_readable(step):
        return schema
    for parts in _steps_with_multiple(Decimal(repr(step))):
        if all(steps := [_readable_float(part) for part in parts]):
            return also(without(schema, "multipleOf"), *({"multipleOf": each} for each in steps))
    return schema


def _steps_with_multiple(step: Decimal) -> Iterator[tuple[Decimal, Decimal]]:
    """Pairs whose least common multiple is `step`, and whose digits llguidance can multiply in 32 bits."""
    digits = int(step.scaleb(_places(step)))
    unit = step / (digits // math.gcd(digits, 10**32))  # Its only factors are twos and fives.
    for twos, fives in product(range(4), repeat=2):
        finer = step / (2**twos * 5**fives)
        if (unit * finer).scaleb(2 * max(_places(unit), _places(finer))) <= _LARGEST_COEFFICIENT:
            yield unit, finer


def _places(number: Decimal) -> int:
    return max(0, -int(number.normalize().as_tuple().exponent))


def _readable_float(step: Decimal) -> float | None:
    nearest = float(step)
    return next(filter(_is_readable, (nearest + by * math.ulp(nearest) for by in (0, -1, 1))), None)


def _is_readable(step: float) -> bool:
    return not problem_with({"multipleOf": step})


def _property_names(schema: Json, definitions: Json) -> Json:
    names = _followed(schema.get("propertyNames"), definitions)
    if not isinstance(names, dict):
        return without(schema, "propertyNames") if names is True else schema
    rest, values = without(schema, "propertyNames"), schema.get("additionalProperties", True)
    names = without(names, "type") if names.get("type") == "string" else names
    if not names:
        return rest
    if schema.get("properties") or schema.get("patternProperties"):
        return schema
    if listed := [name for name in _constants(names) or () if isinstance(name, str)]:
        if len(names) == 1:
            return rest | {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
    elif pattern := _pattern_of_names(names):
        return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return schema


def _pattern_of_names(names: Json) -> str | None:
    if names.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    if names == {"format": "uuid"}:
        return _uuid()
    # zod gives a format's pattern beside its name.
    if names.keys() <= {"pattern", "format"} and isinstance(names.get("pattern"), str):
        first, *others = equivalent_patterns(names["pattern"])
        return None if others else first
    return None


def _unevaluated_properties(schema: Json, definitions: Json) -> Json:
    """Generators close an intersection of objects in this way."""
    members = schema.get("allOf", [])
    if schema.get("unevaluatedProperties") is not False or not isinstance(members, list):
        return schema
    rest = without(schema, "unevaluatedProperties")
    names: Json = {}
    for part in without(rest, "allOf", "$defs"), *(_followed(member, definitions) for member in members):
        if not isinstance(part, dict) or not part.keys() <= {"type", "properties", "required"}:
            return schema
        names |= dict.fromkeys(_properties(part), True)
    return rest | {"properties": names | _properties(rest), "additionalProperties": False}


def _tagged_union(schema: Json, definitions: Json) -> Json:
    """Objects that differ in a constant cannot overlap, so any of them is exactly one of them."""
    members = schema.get("oneOf")
    if not isinstance(members, list) or not members:
        return schema
    options = [_followed(member, definitions) for member in members]
    if not all(isinstance(option, dict) and option.get("type") == "object" for option in options):
        return schema
    tag = next((name for name in _properties(options[0]) if _tells_apart(name, options, definitions)), None)
    if tag is None:
        return schema
    for option in options:
        if tag not in option.get("required", []):  # pydantic needs the tag even where it has a default.
            option["required"] = [*option.get("required", []), tag]
    return also(without(schema, "oneOf"), {"anyOf": members})


def _tells_apart(name: str, options: list[Json], definitions: Json) -> bool:
    seen: list[str] = []
    for option in options:
        constants = _constants(_followed(_properties(option).get(name), definitions))
        if constants is None or not isinstance(option.get("required", []), list):
            return False
        seen += map(_spelling, constants)
    return len(seen) == len(set(seen))


def _spelling(constant: Any) -> str:
    """It is the same for 1 and 1.0, which JSON Schema takes for one value."""
    is_whole = isinstance(constant, float) and constant.is_integer()
    return json.dumps(int(constant) if is_whole else constant, sort_keys=True)


def _followed(schema: Any, definitions: Json) -> Any:
    """What it refers to, if it does nothing else."""
    target = target_of(schema, definitions)
    return target if target is not None and len(schema) == 1 else schema


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _constants(schema: Any) -> list[Any] | None:
    if not isinstance(schema, dict):
        return None
    constants = [schema["const"]] if "const" in schema else schema.get("enum")
    return constants if isinstance(constants, list) else None
