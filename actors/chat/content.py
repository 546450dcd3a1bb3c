"""A turn's content as one string, from which a template can still get its parts and images.

Two lone surrogates, which no decoded request can hold, mark an image and the break between two parts.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tf_actor.actors.chat.images import IMAGE_NOTE
from tf_actor.actors.chat.request import Conversation, Json

IMAGE, BREAK = "\ud800", "\ud801"


def as_text(content: str) -> str:
    return content.replace(BREAK, "\n")


def as_parts(content: str) -> list[Json]:
    """Some templates take the parts themselves."""
    pieces = filter(None, content.replace(IMAGE, f"{BREAK}{IMAGE}{BREAK}").split(BREAK))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return parts or [{"type": "text", "text": ""}]


def keeping_images(conversation: Conversation, is_kept: Sequence[bool]) -> Conversation:
    """Each image that is not kept becomes a note."""
    shown = (IMAGE if kept else IMAGE_NOTE for kept in is_kept)
    turns = []
    for turn in conversation.messages:
        first, *others = turn["content"].split(IMAGE)
        turns.append(turn | {"content": first + "".join(next(shown) + text for text in others)})
    images = tuple(image for image, kept in zip(conversation.images, is_kept, strict=True) if kept)
    return replace(conversation, messages=turns, images=images)
