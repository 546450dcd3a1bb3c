"""What every `quant_method` does: it declares formats, and which layers have them."""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from msgspec import Struct

from tf_actor.protocol.families.formats import (
    GROUP_UNIT,
    LEAST_GROUP,
    Format,
    Plain,
    Rule,
    StoredFormats,
    is_group_size,
)


class Method(Struct, kw_only=True):
    """A subclass's fields are the keys that affect inference."""

    harmless: ClassVar[tuple[str, ...]] = ()
    """These keys tell how the weights were found, or how activations would be rounded."""

    def describe(self) -> StoredFormats:
        raise NotImplementedError


def named(formats: Mapping[str, Format]) -> tuple[Rule, ...]:
    """A name stands for a module and all within it. It may lack its first parts, and `*` is any text."""
    names: dict[Format, list[str]] = {}
    for name, format in formats.items():
        names.setdefault(format, []).append(".*".join(map(re.escape, re.split(r"\*+", name.rstrip(".")))))
    return tuple(Rule(rf"(^|\.)({'|'.join(each)})($|\.)", format) for format, each in names.items())


def left_plain(names: Iterable[str] | None) -> tuple[Rule, ...]:
    return named(dict.fromkeys(names or (), Plain()))


def matching(pattern: str, format: Format) -> Rule:
    """Quantisers match their regular expressions from the start of a layer's name."""
    try:
        return Rule(re.compile(f"^(?:{pattern})").pattern, format)
    except re.error as error:
        raise ValueError(f"quantization_config's pattern {pattern!r} is not supported: {error}") from error


def checked_group(inputs: int | None) -> int | None:
    """Quantisers write -1 for one group of all inputs."""
    if inputs is None or inputs == -1:
        return None
    if not is_group_size(inputs):
        raise ValueError(
            f"quantization_config's groups or blocks of {inputs} inputs are not supported; "
            f"{LEAST_GROUP} and multiples of {GROUP_UNIT} are"
        )
    return inputs
