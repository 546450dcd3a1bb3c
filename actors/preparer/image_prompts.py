"""Chat prompts of a model that sees: each image becomes the tokens of its tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tf_actor.actors.chat.content import IMAGE, as_parts, keeping_images
from tf_actor.actors.chat.request import Conversation, InlineImage
from tf_actor.actors.chat.templates.jinja import ChatTemplate
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, invalid, unsupported
from tf_actor.actors.preparer.pictures import NativePicture, Picture, TiledPicture
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.vision.declaration import offering_text_only, places_for
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.processing import read_native_processing, read_tiled_processing
from tf_actor.protocol.families.vision.tiled import TiledVision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.pages import KEY_BYTES, pack_tokens

_IMAGE, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"

_Picture = TypeVar("_Picture", bound=Picture)


class _TemplateFile(msgspec.Struct):
    chat_template: str


def processors_template(folder: Path) -> str | None:
    """Older checkpoints keep this template apart from the tokenizer's."""
    path = folder / "chat_template.json"
    return (
        msgspec.json.decode(path.read_bytes(), type=_TemplateFile).chat_template if path.is_file() else None
    )


class _TemplateOfParts(ChatTemplate):
    """This kind of template reads each turn's content as a list of texts and images."""

    def _needs_parts(self, content: str) -> bool:
        return True

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        turns = [
            turn | {"content": as_parts(content)}
            if isinstance(content := turn["content"], str) and self._needs_parts(content)
            else turn
            for turn in conversation.messages
        ]
        return super()._apply(replace(conversation, messages=turns), **options)


class _TemplateOfTextsOrParts(_TemplateOfParts):
    """This kind takes a plain text too. Its models were trained on video, so a client may expect one to be seen."""

    def render(self, conversation: Conversation) -> str:
        if conversation.new_video:
            raise unsupported(
                conversation.new_video, "is a video, which is not supported. Send frames as images"
            )
        return super().render(conversation)

    def _needs_parts(self, content: str) -> bool:
        return IMAGE in content


@dataclass(frozen=True)
class ImagePrompt:
    """Its length is known before any pixel is decoded."""

    tokens: list[int]
    pictures: list[Picture]
    tile_positions: list[int]
    held_tokens: int

    def tiles(self) -> tuple[Tile, ...]:
        pieces = [(picture, pixels) for picture in self.pictures for pixels in picture.tiles()]
        places = places_for((picture.tile_tokens for picture, _ in pieces), self.held_tokens)
        return tuple(
            Tile(
                position, picture.tile_tokens, _digest(picture, pixels), pixels, picture.tile_shape[0], place
            )
            for position, place, (picture, pixels) in zip(self.tile_positions, places, pieces, strict=True)
        )


def _digest(picture: Picture, pixels: bytes) -> bytes:
    """The same pixels in another shape get other positions."""
    return blake2b(pixels, digest_size=KEY_BYTES, salt=pack_tokens(picture.tile_shape)).digest()


class _Showing(ABC, Generic[_Picture]):
    """How one kind of encoder is shown pictures."""

    template_class: type[ChatTemplate]

    @abstractmethod
    def open(self, image: InlineImage) -> _Picture: ...

    @abstractmethod
    def tokens_of(self, picture: _Picture) -> list[int]:
        """These replace the one image token that the template writes."""


class _ShowingTiles(_Showing[TiledPicture]):
    template_class = _TemplateOfParts

    def __init__(self, folder: Path, vision: TiledVision, tokenizer: Any) -> None:
        self._vision, self._tokenizer = vision, tokenizer
        self._processing = read_tiled_processing(folder, vision)
        if self._encode(_IMAGE) != [vision.image_token]:
            raise OperatorError(f"{_IMAGE} is not token {vision.image_token}, as config.json says it is.")

    def open(self, image: InlineImage) -> TiledPicture:
        return TiledPicture(image, self._vision, self._processing)

    def tokens_of(self, picture: TiledPicture) -> list[int]:
        return self._encode("".join(self._layout(picture)))

    def _layout(self, picture: TiledPicture) -> Iterator[str]:
        tile, (columns, rows) = _IMAGE * picture.tile_tokens, picture.grid
        if picture.is_split:
            for row in range(1, rows + 1):
                yield from (f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
                yield "\n"
            yield "\n"
        yield f"{_BORDER}{_WHOLE}{tile}{_BORDER}"

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


class _ShowingWhole(_Showing[NativePicture]):
    template_class = _TemplateOfTextsOrParts

    def __init__(self, folder: Path, vision: NativeVision, _: Any) -> None:
        self._vision, self._processing = vision, read_native_processing(folder, vision)

    def open(self, image: InlineImage) -> NativePicture:
        return NativePicture(image, self._vision, self._processing)

    def tokens_of(self, picture: NativePicture) -> list[int]:
        return [self._vision.image_token] * picture.tile_tokens


_SHOWINGS: dict[type[Vision], Callable[[Path, Any, Any], _Showing[Any]]] = {
    TiledVision: _ShowingTiles,
    NativeVision: _ShowingWhole,
}


class ImagePrompts:
    def __init__(self, folder: Path, vision: Vision, tokenizer: Any) -> None:
        with offering_text_only():
            self._vision, self._showing = vision, _SHOWINGS[type(vision)](folder, vision, tokenizer)
        self.template_class = self._showing.template_class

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
        try:
            picture: Picture = self._showing.open(image)
            if not image.is_new:
                picture.check()
        except ApiError:
            if image.is_new:
                raise
            return None
        return picture

    def expand(self, pictures: list[Picture], templated: list[int]) -> ImagePrompt:
        """`templated` has one image token for each image."""
        image_token, waiting = self._vision.image_token, iter(pictures)
        if templated.count(image_token) != len(pictures):
            raise ApiError(400, "The model's chat template does not show each image once.", "messages")
        tokens: list[int] = []
        positions: list[int] = []
        for token in templated:
            if token != image_token:
                tokens.append(token)
                continue
            own = self._showing.tokens_of(picture := next(waiting))
            shown = [position for position, each in enumerate(own, len(tokens)) if each == image_token]
            positions += shown[:: picture.tile_tokens]
            tokens += own
        return ImagePrompt(tokens, pictures, positions, self._vision.held_tokens)
