"""Decodes JSON as clients really send it into typed requests, with errors that name the field."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, invalid, unsupported

Request = TypeVar("Request")

# An escaped backslash and a whole pair are matched too, so that neither is taken for a lone half.
_SURROGATE_ESCAPE = re.compile(
    r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<number>NaN|Infinity)')
_FIELD_IN_ERROR = re.compile(r"`\$\.([^`]+)`$|missing required field `(\w+)`$")
_FLOAT_FOR_INTEGER = re.compile(r"Expected `int\b[^`]*`, got `float`")
_MAX_NEUTRAL_BYTES = 256

NULL = msgspec.Raw(b"null")


def decode(body: bytes, shape: type[Request]) -> Request:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return _decode_typed(body, shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decode_typed(_repair(body), shape)
    except msgspec.ValidationError as error:
        field = _FIELD_IN_ERROR.search(str(error))
        raise ApiError(400, f"Invalid request: {error}", field and (field[1] or field[2])) from None
    except msgspec.DecodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None


def decode_field(value: msgspec.Raw, shape: type[Request], param: str) -> Request | None:
    """Decode a field of free-form JSON, which is measured before anything is built from it."""
    if len(value) > limits.MAX_SCHEMA_BYTES:
        raise invalid(param, f"is over {limits.MAX_SCHEMA_BYTES} bytes")
    try:
        plain = decode(bytes(value), object)
        if is_too_deep(plain):
            raise ApiError(400, f"It is nested more than {limits.MAX_NESTING} levels deep")
        return None if plain is None else msgspec.convert(plain, shape)
    except (ApiError, msgspec.ValidationError) as error:
        raise invalid(param, f"is not valid. {str(error).rstrip('.')}") from None


def is_too_deep(value: object, room: int = limits.MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return room == 0 or any(is_too_deep(member, room - 1) for member in members)


def _decode_typed(body: bytes | str, shape: type[Request]) -> Request:
    """To JSON Schema 4.0 is an integer, and encoders with one number type write it so."""
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        if not _FLOAT_FOR_INTEGER.match(str(error)):
            raise
    return msgspec.json.decode(body, type=shape, strict=False)


def _repair(body: bytes) -> str:
    """Mend what lax encoders write. Half an emoji stays in a history, so refusing it would end the chat."""
    text = body.decode(errors="replace")
    text = _SURROGATE_ESCAPE.sub(lambda match: "\\ufffd" if match["lone"] else match[0], text)
    if "NaN" in text or "Infinity" in text:
        # A number out of range is refused with the name of its field; a bare NaN would not be.
        text = _STRING_OR_NON_FINITE.sub(lambda match: "1e999" if match["number"] else match[0], text)
    return text


class UnsupportedFields:
    """Fields that would change the answer, each with the values, besides null, at which it does not."""

    def __init__(self, neutral_values: Mapping[str, tuple[object, ...]]) -> None:
        self._neutral_values = neutral_values
        self._shape: Any = msgspec.defstruct(
            "Unsupported", [(name, msgspec.Raw, NULL) for name in neutral_values]
        )

    def refuse(self, body: bytes) -> None:
        found = decode(body, self._shape)
        for name, neutral in self._neutral_values.items():
            if not is_one_of(getattr(found, name), (None, *neutral)):
                raise unsupported(name)


def is_one_of(value: msgspec.Raw, candidates: tuple[object, ...]) -> bool:
    """Compare with some short values, without building a huge one."""
    try:
        return len(value) <= _MAX_NEUTRAL_BYTES and msgspec.json.decode(value) in candidates
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
