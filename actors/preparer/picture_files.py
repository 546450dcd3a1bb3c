"""Reads an image's file, as clients encode and send it, into upright 8-bit RGB within the limits."""

import binascii
import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from tf_actor.actors.chat.request import InlineImage
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, invalid

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FORMAT_NAMES = "PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc")
_MAX_SIDE = 1_000_000  # Resizing takes about 50 bytes for each pixel of a side.
_MAX_CHARS_PER_BYTE = 5  # This leaves room for base64 with line breaks, all of it percent-encoded.
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", " \t\n\f\r")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_HEAD, _PNG_CHECKSUM_BYTES = struct.Struct(">I4s"), 4
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")

_JPEG_SIGNATURE, _JPEG_SEGMENT_HEAD, _JPEG_MARKER_BYTES = b"\xff\xd8", struct.Struct(">HH"), 2
_JPEG_TABLES, _JPEG_METADATA = {*range(0xFFC0, 0xFFD0), 0xFFDB, 0xFFDD}, {*range(0xFFE0, 0xFFF0), 0xFFFE}
_JPEG_NEEDED_METADATA = {0xFFE0: 16, 0xFFE1: 2, 0xFFEE: 14}
"""JFIF's and Adobe's segments decide the colours, and EXIF's the orientation. These are their least lengths."""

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
"""The keys are EXIF's orientations."""


class PictureFile:
    """Only its header is read until `check` or `pixels` is called."""

    def __init__(self, source: InlineImage) -> None:
        self._path = source.path
        file = _decoded(source)
        if file[4:].startswith(_HEIC_BRANDS):
            raise invalid(self._path, f"is a HEIC image. Send it as {_FORMAT_NAMES}")
        if file.startswith(_JPEG_SIGNATURE):
            file = _jpeg_without_metadata(file)
        self._file = _png_without_metadata(file) if file.startswith(_PNG_SIGNATURE) else file
        with self._opened() as image:
            width, height = image.size
        if not 0 < width * height <= limits.MAX_IMAGE_PIXELS:
            raise self._too_many_pixels()
        if max(width, height) > _MAX_SIDE:
            raise invalid(self._path, f"is an image with a side of over {_MAX_SIDE} pixels")
        self._orientation = _orientation_of(file)
        self.size = (height, width) if self._orientation >= _FIRST_SIDEWAYS_ORIENTATION else (width, height)

    def check(self) -> None:
        """Raises what `pixels` would. Only decoding can tell, but a JPEG can be decoded at an eighth of its size."""
        with self._opened() as image:
            image.draft(None, (1, 1))
            _as_rgb(image.crop((0, 0, 1, 1)))

    def pixels(self) -> Image.Image:
        with self._opened() as image:
            rgb = _as_rgb(image)
        return rgb.transpose(_UPRIGHTING[self._orientation]) if self._orientation in _UPRIGHTING else rgb

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with _quietly_opened(self._file) as image:
                yield image
        except Image.DecompressionBombError:
            raise self._too_many_pixels() from None
        except Exception:  # A damaged file makes Pillow's parsers raise anything.
            raise invalid(self._path, f"is not a whole {_FORMAT_NAMES} image") from None

    def _too_many_pixels(self) -> ApiError:
        return invalid(self._path, f"is an image of over {limits.MAX_IMAGE_PIXELS} pixels")


@contextmanager
def _quietly_opened(file: bytes) -> Iterator[Image.Image]:
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(file), formats=_FORMATS) as image:
        yield image


def _decoded(source: InlineImage) -> bytes:
    """Takes base64 in either alphabet, with or without padding, line breaks and percent-encoding."""
    too_large = invalid(source.path, f"is an image of over {limits.MAX_IMAGE_BYTES} bytes")
    if len(source.base64) > _MAX_CHARS_PER_BYTE * limits.MAX_IMAGE_BYTES:
        raise too_large
    text = unquote(source.base64).translate(_TO_STANDARD_BASE64).rstrip("=")
    if len(text) > math.ceil(4 * limits.MAX_IMAGE_BYTES / 3):
        raise too_large
    try:
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise invalid(source.path, "holds an image that is not valid base64") from None


def _png_without_metadata(file: bytes) -> bytes:
    """Pillow refuses a whole PNG for one damaged or large chunk of EXIF, text or colour profile."""
    kept, start = bytearray(_PNG_SIGNATURE), len(_PNG_SIGNATURE)
    while start + _PNG_CHUNK_HEAD.size <= len(file):
        length, kind = _PNG_CHUNK_HEAD.unpack_from(file, start)
        end = start + _PNG_CHUNK_HEAD.size + length + _PNG_CHECKSUM_BYTES
        if kind in _PNG_PIXEL_CHUNKS:
            kept += file[start:end]
        start = end
    return bytes(kept)


def _jpeg_without_metadata(file: bytes) -> bytes:
    """Pillow refuses a whole JPEG for a damaged colour profile or a segment that an editor left."""
    kept, start = bytearray(_JPEG_SIGNATURE), len(_JPEG_SIGNATURE)
    while start + _JPEG_SEGMENT_HEAD.size <= len(file):
        marker, length = _JPEG_SEGMENT_HEAD.unpack_from(file, start)
        if marker not in _JPEG_TABLES and marker not in _JPEG_METADATA:
            break
        end = start + _JPEG_MARKER_BYTES + length
        if marker in _JPEG_TABLES or length >= _JPEG_NEEDED_METADATA.get(marker, math.inf):
            kept += file[start:end]
        start = end
    return bytes(kept) + file[start:]


def _orientation_of(file: bytes) -> int:
    """A picture whose EXIF cannot be read is taken as it is stored."""
    try:
        with _quietly_opened(file) as image:
            # Pillow turns a TIFF by itself, and a PNG's own `getexif` would decode all of it.
            exif = Image.Exif() if image.format == "TIFF" else Image.Image.getexif(image)
            orientation = exif.get(ExifTags.Base.Orientation)
    except Exception:  # Damaged EXIF makes Pillow's parser raise anything.
        return 1
    return orientation if isinstance(orientation, int) and orientation in _UPRIGHTING else 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep grey clips it at 255."""
    samples = np.asarray(image)
    if samples.dtype.kind == "u":
        grey = (samples >> (_depth_of(image) - 8)).astype(np.uint8)
    else:
        grey = _scaled_to_bytes(np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0))
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _depth_of(image: Image.Image) -> int:
    """A TIFF of 12 bits has the same mode as one of 16."""
    is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
    return int(image.getexif()[ExifTags.Base.BitsPerSample]) if is_tiff else 16


def _scaled_to_bytes(samples: np.ndarray) -> np.ndarray:
    """Floats and signed integers state no range, so they get the first usual one that holds them, or their own."""
    low, high = min(0.0, float(samples.min())), float(samples.max())
    white = next((usual for usual in (1, 255, 65_535) if low == 0 and high <= usual), high)
    scale = 255 / ((white - low) or 1)
    return np.asarray(np.rint(samples * scale - low * scale), dtype=np.uint8)
