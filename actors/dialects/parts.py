"""Reads the parts of a message, in any dialect, as texts and images.

Clients resend their history, so a part that was refused once would end the conversation. Every kind is
therefore shown: as its text where it has any, and otherwise as a note to the model.
"""

import base64
import codecs
import json
import re
from collections.abc import Iterator

from msgspec import Struct

from tf_actor.actors.chat.images import base64_of, image_in, is_data_url
from tf_actor.actors.chat.request import InlineImage, Json
from tf_actor.actors.dialects.tools import flat_name
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import invalid


class ToolOffer(Struct, frozen=True):
    name: str


class Line(str):
    """Text that stands for a part of another kind. Newlines surround it even if a template joins text parts."""


class VideoNote(Line):
    path: str


Piece = str | InlineImage | ToolOffer

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_TYPES = ("image_url", "input_image", "image", "computer_screenshot")
_FILE_TYPES = ("document", "file", "input_file")
_AUDIO_TYPES = ("input_audio", "audio", "audio_url")
_VIDEO_TYPES = ("input_video", "video", "video_url")
_RECORDING_NOTE = "[A recording was here. It cannot be played.]"
_BOOKKEEPING = re.compile(
    r"type|id|\w+_id|cache_control|caller|citations|signature|fingerprint|encrypted_\w+"
)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ENCODED = re.compile(r"(data:[^,]{0,256},)?[\w+/=-]{1024,}+", re.ASCII)


def read_content(content: object, path: str, depth: int = 0) -> Iterator[Piece]:
    """The content may be a string, a part, or a list of those."""
    if depth > limits.MAX_NESTING:
        raise invalid(path, f"is nested over {limits.MAX_NESTING} levels deep")
    if isinstance(content, list):
        for index, part in enumerate(content):
            yield from read_content(part, f"{path}[{index}]", depth + 1)
    elif isinstance(content, dict):
        yield from _read_part(content, path, depth + 1)
    elif content is not None:
        yield content if isinstance(content, str) else json.dumps(content)


def string_in(part: Json, key: str, path: str) -> str:
    """An absent string is empty."""
    if (value := part.get(key)) is None or isinstance(value, str):
        return value or ""
    raise invalid(f"{path}.{key}", "must be a string")


def tool_change(tool: object, is_offered: bool) -> Piece:
    """A tool that is withdrawn stays in the list, so that the cache holds."""
    fields = tool if isinstance(tool, dict) else {}
    name = str(fields.get("tool_name") or fields.get("name") or fields.get("type"))
    name = flat_name(name, str(fields.get("namespace") or ""))
    return ToolOffer(name) if is_offered else f"[The tool `{name}` can no longer be called.]"


def _read_part(part: Json, path: str, depth: int) -> Iterator[Piece]:
    kind = part.get("type")
    if kind in _TEXT_TYPES or (kind is None and part.keys() == {"text"}):
        if part.get("text") is None:
            raise invalid(f"{path}.text", "must be a string")
        yield string_in(part, "text", path)
    elif kind == "refusal":
        yield string_in(part, "refusal", path)
    elif kind in _IMAGE_TYPES:
        yield image_in(part, path)
    elif kind in _VIDEO_TYPES:
        note = VideoNote(_RECORDING_NOTE)
        note.path = path
        yield note
    else:
        pieces = _describe(part, path, depth)
        yield from (Line(piece) if type(piece) is str else piece for piece in pieces)


def _describe(part: Json, path: str, depth: int) -> Iterator[Piece]:
    kind = part.get("type")
    if kind in _FILE_TYPES:
        yield from _read_file(part["file"] if isinstance(part.get("file"), dict) else part, path, depth)
    elif kind in _AUDIO_TYPES:
        yield _RECORDING_NOTE
    elif kind == "tool_reference":
        yield tool_change(part, True)
    elif kind in ("tool_addition", "tool_removal"):
        yield tool_change(part.get("tool"), kind == "tool_addition")
    else:
        yield from _read_fields(part, path, depth)


def _read_file(file: Json, path: str, depth: int) -> Iterator[Piece]:
    source = file["source"] if isinstance(file.get("source"), dict) else {}
    name = file.get("title") or file.get("filename") or file.get("file_url") or source.get("url")
    yield f"[File: {name}]" if name and not is_data_url(name) else "[File]"
    yield string_in(file, "context", path)
    if source.get("type") in ("text", "content"):
        yield from read_content(source.get("content") or source.get("data"), f"{path}.source", depth)
    else:
        data = file.get("file_data") or source.get("data")
        data = data or next(filter(is_data_url, [file.get("file_url"), source.get("url")]), None)
        yield _text_of_file(base64_of(data) or data) or "[Its content cannot be shown.]"


def _text_of_file(data: object) -> str:
    """It is empty unless the data is a text file in base64."""
    try:
        file = base64.b64decode(data) if isinstance(data, str) else b""
        text = file.decode("utf-16" if file.startswith(_UTF16_MARKS) else "utf-8-sig")
    except ValueError:
        return ""
    return "" if "\0" in text or text.startswith("%PDF-") else text


def _read_fields(part: Json, path: str, depth: int) -> Iterator[Piece]:
    """A kind with no form of its own, such as a hosted tool's result, is shown field by field."""
    kind = part.get("type")
    if isinstance(kind, str):
        yield f"[{kind}]"
    for key, value in part.items():
        if value in (None, "", [], {}) or (kind and _BOOKKEEPING.fullmatch(key)):
            continue
        if key in ("input", "arguments", "action", "input_schema", "parameters") and isinstance(value, dict):
            yield f"{key}: {json.dumps(value, ensure_ascii=False)}"  # Its `type` names no kind of part.
        elif isinstance(value, dict | list):
            yield f"{key}:"
            yield from read_content(value, f"{path}.{key}", depth)
        else:
            is_opaque = isinstance(value, str) and _ENCODED.fullmatch(value)
            yield f"{key}: {'[It cannot be shown.]' if is_opaque else value}"
