"""Images in a conversation, before anything is decoded.

Turns are plain text until they reach the template, so an image stands in its turn as one character: a lone
surrogate, which no decoded request can hold.
"""

import re
from collections.abc import Iterator, Sequence

from tf_actor.actors.gateway.dialects.request import InlineImage, Json

_FIRST_STAND_IN = 0xD800
_STAND_IN = re.compile("([\ud800-\udbff])")


def stand_in(index: int) -> str:
    return chr(_FIRST_STAND_IN + index)


def in_order_shown(turns: Sequence[Json], images: Sequence[InlineImage]) -> Iterator[InlineImage]:
    for turn in turns:
        yield from (images[ord(found) - _FIRST_STAND_IN] for found in _STAND_IN.findall(turn["content"]))


def as_parts(text: str) -> list[Json]:
    """A turn's content, as the templates of models that see read it."""
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_STAND_IN.split(text))
        if piece
    ]
    return parts or [{"type": "text", "text": ""}]
