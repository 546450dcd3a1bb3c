"""The strings that a plain schema allows, for formats that write a string without JSON's quotes and escapes."""

from itertools import product
from typing import Any, NamedTuple

from tf_actor.actors.chat.request import Json
from tf_actor.actors.chat.schemas.patterns import matching_whole
from tf_actor.actors.chat.schemas.references import as_object, target_of

_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[0-9]{{4}}-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_HOURS = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IN_HOST = "[a-zA-Z0-9._~!$&'()*+,;=-]|%[0-9a-fA-F]{2}"
_IN_PATH = f"(?:{_IN_HOST}|[:@])"


def _groups(least: int, most: int) -> str:
    """Matches that many groups of an IPv6 address."""
    groups = f"[0-9a-fA-F]{{1,4}}(?::[0-9a-fA-F]{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if most == 0 else groups if least else f"(?:{groups})?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(0, left)}::{_groups(0, 7 - left)}" for left in range(8))])
_AUTHORITY = rf"//(?:(?:{_IN_HOST}|:)*@)?(?:(?:{_IN_HOST})*|\[(?:{_IPV6})\])(?::[0-9]*)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]+"),
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": _IPV6,
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_AUTHORITY}|/?{_IN_PATH}+)(?:/{_IN_PATH}*)*"
    rf"(?:\?(?:{_IN_PATH}|[/?])*)?(?:#(?:{_IN_PATH}|[/?])*)?",
}
"""llguidance knows these only inside JSON. Each leaves out a few rare spellings, such as a leap second."""
_MAX_HOPS = 6
_MAX_FORMS = 1024


class Strings(NamedTuple):
    """Those that meet all of these conditions."""

    constants: tuple[str, ...] | None = None
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    """Each must match the whole string."""

    def shared_with(self, other: "Strings") -> "Strings":
        constants = self.constants if other.constants is None else other.constants
        if self.constants is not None and other.constants is not None:
            constants = tuple(sorted({*self.constants} & {*other.constants}))
        most = min((each for each in (self.most, other.most) if each is not None), default=None)
        return Strings(constants, max(self.least, other.least), most, self.patterns + other.patterns)

    @property
    def is_empty(self) -> bool:
        return self.constants == () or (self.most is not None and self.most < self.least)


class _IntricateError(Exception):
    pass


def strings_of(schema: Json, root: Json) -> list[Strings] | None:
    """Returns None where only JSON can say it. llguidance must have taken the root."""
    try:
        return _strings(schema, root.get("$defs", {}), _MAX_HOPS)
    except _IntricateError:
        return None


def _strings(schema: Any, definitions: Json, hops: int) -> list[Strings]:
    schema = as_object(schema)
    types = schema.get("type", "string")
    if "string" not in (types if isinstance(types, list) else [types]):
        return []
    if not hops or {"not", "if"} & schema.keys():
        raise _IntricateError
    # llguidance takes a `oneOf` only if its members cannot overlap.
    choices = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    choices += [
        [each] for each in (*schema.get("allOf", ()), target_of(schema, definitions)) if each is not None
    ]
    forms = [_own_conditions(schema)]
    for members in choices:
        others = [form for member in members for form in _strings(member, definitions, hops - 1)]
        if len(forms) * len(others) > _MAX_FORMS:
            raise _IntricateError
        forms = [form.shared_with(other) for form, other in product(forms, others)]
    return [form for form in forms if not form.is_empty]


def _own_conditions(schema: Json) -> Strings:
    patterns = [matching_whole(schema["pattern"])] if "pattern" in schema else []
    patterns += [_FORMATS[schema["format"]]] if "format" in schema else []
    most = int(schema["maxLength"]) if "maxLength" in schema else None
    form = Strings(None, int(schema.get("minLength", 0)), most, tuple(patterns))
    for constants in ([schema["const"]] if "const" in schema else None), schema.get("enum"):
        if constants is not None:
            form = form.shared_with(Strings(tuple(each for each in constants if isinstance(each, str))))
    return form
