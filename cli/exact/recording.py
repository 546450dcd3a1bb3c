"""The file of `--record` and `--compare`. It holds whole requests, so any later release can replay it."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tf_actor.cli.exact.cases import Case
from tf_actor.cli.exact.outputs import Step
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.text_files import read_text

VERSION = 1
_MAX_BYTES = 256 * 1024 * 1024


class RecordedCase(Case):
    output: Annotated[list[Step], Meta(min_length=1)]


class Recording(Struct):
    version: int
    model: str
    cases: Annotated[list[RecordedCase], Meta(min_length=1)]


class _Header(Struct):
    version: Annotated[int, Meta(ge=1)]


class _RequiredFields(Struct):
    prompt: list[int]
    max_tokens: int


def save(path: Path, model: str, cases: list[RecordedCase]) -> None:
    try:
        path.write_bytes(msgspec.json.encode(Recording(VERSION, model, cases)) + b"\n")
    except OSError as error:
        raise OperatorError(f"Cannot write the recording {path}: {error.strerror}.") from error


def load(path: Path) -> Recording:
    try:
        return _decode(read_text(path, "a recording", max_bytes=_MAX_BYTES), path)
    except OSError as error:
        raise OperatorError(f"Cannot read the recording {path}: {error.strerror}.") from error
    except msgspec.DecodeError as error:
        raise OperatorError(f"{path} is not a recording of `tf-actor exact --record`: {error}") from error


def _decode(content: str, path: Path) -> Recording:
    version = msgspec.json.decode(content, type=_Header).version
    if version > VERSION:
        raise OperatorError(
            f"{path} is a version {version} recording, and this release reads up to version {VERSION}. "
            "Upgrade tf-actor."
        )
    recording = msgspec.json.decode(content, type=Recording)
    msgspec.convert([case.request for case in recording.cases], list[_RequiredFields])
    return recording
