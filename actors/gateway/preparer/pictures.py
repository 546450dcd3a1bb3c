"""Opening an image within its limits, and cutting it into the tiles that transformers' Idefics3 would."""

import binascii
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.request import InlineImage
from tf_actor.actors.gateway.errors import ApiError, invalid
from tf_actor.protocol.configs.image_processing import ImageProcessing

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FIRST_SIDEWAYS_ORIENTATION = 5
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""

Size = tuple[int, int]
"""Across, then down."""


class Picture:
    """Only its header is read until `tiles` is called."""

    def __init__(self, source: InlineImage, processing: ImageProcessing) -> None:
        self._path, self._processing = source.path, processing
        self._tile_size = processing.max_image_size.longest_edge
        self._file = _file_of(source)
        with self._opened() as image:
            if not 0 < image.width * image.height <= limits.MAX_IMAGE_PIXELS:
                raise self._too_many_pixels()
            self._orientation = _orientation_of(image)
            sideways = self._orientation >= _FIRST_SIDEWAYS_ORIENTATION
            width, height = (image.height, image.width) if sideways else image.size
        self._scaled = _scaled(width, height, processing.size.longest_edge)
        self.grid: Size = _grid(*self._scaled, self._tile_size) if processing.do_image_splitting else (1, 1)

    @property
    def is_split(self) -> bool:
        return self.grid != (1, 1)

    def tiles(self) -> Iterator[bytes]:
        """The grid's tiles line by line if it is split, and then the whole picture as one."""
        (columns, rows), size, resample = self.grid, self._tile_size, self._processing.resample
        with self._opened() as image:
            whole = _without_transparency(image)
            if self._orientation in _UPRIGHTING:
                whole = whole.transpose(_UPRIGHTING[self._orientation])
            whole = whole.resize(self._scaled, resample).resize((columns * size, rows * size), resample)
        if self.is_split:
            for top in range(0, whole.height, size):
                for left in range(0, whole.width, size):
                    yield whole.crop((left, top, left + size, top + size)).tobytes()
        yield whole.resize((size, size), resample).tobytes()

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(io.BytesIO(self._file), formats=_FORMATS) as image,
            ):
                yield image
        except ApiError:
            raise
        except Image.DecompressionBombError:
            raise self._too_many_pixels() from None
        except Exception:  # a damaged file makes Pillow's parsers raise anything
            raise invalid(self._path, "is not a whole PNG, JPEG, WebP or GIF image") from None

    def _too_many_pixels(self) -> ApiError:
        return invalid(self._path, f"is an image of over {limits.MAX_IMAGE_PIXELS} pixels")


def _file_of(source: InlineImage) -> bytes:
    text = source.base64.replace("\n", "").replace("\r", "")
    if len(text) > 4 * math.ceil(limits.MAX_IMAGE_BYTES / 3):
        raise invalid(source.path, f"is an image of over {limits.MAX_IMAGE_BYTES} bytes")
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raise invalid(source.path, "holds an image that is not valid base64") from None


def _orientation_of(image: Image.Image) -> int:
    """From the header alone: a PNG's own `getexif` decodes all of it."""
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and orientation in _UPRIGHTING else 1


def _without_transparency(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scaled(width: int, height: int, longest: int) -> Size:
    """The shorter side becomes even. The floating point is transformers', since it decides the size."""
    shorter = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    shorter = max(1, shorter + shorter % 2)
    return (longest, shorter) if width >= height else (shorter, longest)


def _grid(width: int, height: int, tile_size: int) -> Size:
    """The longer side is stretched to whole tiles, and then the shorter."""
    along = math.ceil(max(width, height) / tile_size)
    stretched = along * tile_size
    shorter = int(stretched / (width / height)) if width >= height else int(stretched * (width / height))
    across = max(1, math.ceil(shorter / tile_size))
    return (along, across) if width >= height else (across, along)
