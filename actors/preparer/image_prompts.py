"""Chat prompts of a model that sees: each image becomes the tokens of its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tf_actor.actors.chat.content import as_parts, keeping_images
from tf_actor.actors.chat.request import Conversation, InlineImage
from tf_actor.actors.chat.templates.jinja import ChatTemplate
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, invalid
from tf_actor.actors.preparer.pictures import Picture
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.image_processing import read_image_processing
from tf_actor.protocol.families.spec import Vision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.pages import KEY_BYTES

_IMAGE, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


class _TemplateFile(msgspec.Struct):
    chat_template: str


def processors_template(folder: Path) -> str | None:
    """Older checkpoints keep this template apart from the tokenizer's."""
    path = folder / "chat_template.json"
    return (
        msgspec.json.decode(path.read_bytes(), type=_TemplateFile).chat_template if path.is_file() else None
    )


class TemplateOfParts(ChatTemplate):
    """This kind of template reads each turn's content as a list of texts and images."""

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        turns = [
            turn | {"content": as_parts(turn["content"])} if isinstance(turn["content"], str) else turn
            for turn in conversation.messages
        ]
        return super()._apply(replace(conversation, messages=turns), **options)


@dataclass(frozen=True)
class ImagePrompt:
    """Its length is known before any pixel is decoded."""

    tokens: list[int]
    pictures: list[Picture]
    tile_positions: list[int]
    tile_tokens: int

    def tiles(self) -> tuple[Tile, ...]:
        all_pixels = (pixels for picture in self.pictures for pixels in picture.tiles())
        return tuple(
            Tile(position, self.tile_tokens, blake2b(pixels, digest_size=KEY_BYTES).digest(), pixels)
            for position, pixels in zip(self.tile_positions, all_pixels, strict=True)
        )


class ImagePrompts:
    template_class: type[ChatTemplate] = TemplateOfParts

    def __init__(self, folder: Path, vision: Vision, tokenizer: Any) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        self._processing = read_image_processing(folder, vision)
        if self._encode(_IMAGE) != [vision.image_token]:
            raise OperatorError(f"{_IMAGE} is not token {vision.image_token}, as config.json says it is.")

    def pictures_of(self, conversation: Conversation) -> tuple[Conversation, list[Picture]]:
        """Keeps the newest that a request may hold. Older images, and old ones that cannot be read, become notes."""
        newest_first: list[Picture | None] = []
        room = limits.MAX_IMAGES
        for image in reversed(conversation.images):
            if not room and image.is_new:
                raise invalid(image.path, f"is one image too many: a turn may hold {limits.MAX_IMAGES}")
            newest_first.append(self._picture(image) if room else None)
            room -= newest_first[-1] is not None
        pictures = newest_first[::-1]
        return keeping_images(conversation, [*map(bool, pictures)]), [*filter(None, pictures)]

    def _picture(self, image: InlineImage) -> Picture | None:
        if image.is_new:
            return Picture(image, self._processing)
        try:
            picture = Picture(image, self._processing)
            picture.check()
        except ApiError:
            return None
        return picture

    def expand(self, pictures: list[Picture], templated: list[int]) -> ImagePrompt:
        """`templated` has one image token for each image."""
        image_token, length = self._vision.image_token, self._vision.tile_tokens
        if templated.count(image_token) != len(pictures):
            raise ApiError(400, "The model's chat template does not show each image once.", "messages")
        tokens: list[int] = []
        layouts = (self._encode("".join(self._layout(picture))) for picture in pictures)
        for token in templated:
            tokens += next(layouts) if token == image_token else (token,)
        positions = [position for position, token in enumerate(tokens) if token == image_token]
        return ImagePrompt(tokens, pictures, positions[::length], length)

    def _layout(self, picture: Picture) -> Iterator[str]:
        tile, (columns, rows) = _IMAGE * self._vision.tile_tokens, picture.grid
        if picture.is_split:
            for row in range(1, rows + 1):
                yield from (f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
                yield "\n"
            yield "\n"
        yield f"{_BORDER}{_WHOLE}{tile}{_BORDER}"

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
