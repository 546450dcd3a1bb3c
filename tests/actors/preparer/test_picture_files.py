"""A picture gives the same pixels however a phone, a browser or a library encodes and sends it."""

import base64
import io
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.pictures import file_of, noise
from tf_actor.actors.chat.request import InlineImage
from tf_actor.actors.http.errors import ApiError
from tf_actor.actors.preparer.picture_files import PictureFile

GREY = np.add.outer(np.arange(24) * 4, np.arange(40) * 4).astype(np.uint8)
COLOUR = Image.fromarray(np.dstack([GREY, GREY[::-1], 255 - GREY]))
OTHER = noise(40, 24)
DEEP = GREY.astype(np.uint16) * 257


def opened(file):
    return PictureFile(InlineImage(base64.b64encode(file).decode(), "image"))


def distance(file, expected):
    picture = opened(file)
    picture.check()
    pixels = picture.pixels()
    assert (pixels.mode, pixels.size, picture.size) == ("RGB", expected.size, expected.size)
    return np.abs(np.asarray(pixels, int) - np.asarray(expected.convert("RGB"), int)).max()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def deep_png(samples, colour_type, *chunks):
    header = struct.pack(">IIBBBBB", 40, 24, 16, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in samples))
    parts = [chunk(b"IHDR", header), *chunks, chunk(b"IDAT", data), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "A maker of phones"
    return exif.tobytes()


DEEP_GREYS = {
    "png": deep_png(DEEP, 0),
    "png with alpha": deep_png(np.dstack([DEEP, np.full_like(DEEP, 65_535)]), 4),
    "png in rgb": deep_png(np.dstack([DEEP] * 3), 2),
    "tiff": file_of(Image.fromarray(DEEP), "TIFF"),
    "big-endian tiff": file_of(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
    "integers to 255": file_of(Image.fromarray(GREY.astype(np.int32)), "TIFF"),
    "integers to 65535": file_of(Image.fromarray(DEEP.astype(np.int32)), "TIFF"),
    "floats to 1": file_of(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    "floats to 255": file_of(Image.fromarray(GREY.astype(np.float32)), "TIFF"),
}


@pytest.mark.parametrize("name", DEEP_GREYS)
def test_deep_grey_is_scaled_to_eight_bits(name):
    assert distance(DEEP_GREYS[name], Image.fromarray(GREY)) == 0


def test_samples_outside_the_usual_ranges_are_stretched():
    file = file_of(Image.fromarray(np.array([[-1000, np.nan, 4100]], np.float32)), "TIFF")
    assert distance(file, Image.frombytes("L", (3, 1), bytes([0, 50, 255]))) == 0


@pytest.mark.parametrize(
    "file",
    [
        deep_png(DEEP, 0, chunk(b"tRNS", struct.pack(">H", 8 * 257))),
        file_of(Image.fromarray(GREY), transparency=8),
        file_of(Image.fromarray(GREY).convert("P"), transparency=8),
        file_of(Image.fromarray(GREY).convert("RGB"), transparency=(8, 8, 8)),
        file_of(Image.fromarray(np.dstack([GREY, (GREY != 8) * np.uint8(255)]))),
    ],
    ids=["16 bits", "grey", "palette", "rgb", "alpha"],
)
def test_what_is_transparent_is_white(file):
    assert distance(file, Image.fromarray(np.where(GREY == 8, np.uint8(255), GREY))) == 0


@pytest.mark.parametrize(
    ("mode", "format", "options", "loss"),
    [
        ("RGB", "BMP", {}, 0),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}, 0),
        ("CMYK", "TIFF", {}, 0),
        ("CMYK", "JPEG", {"quality": 95}, 8),
        ("RGB", "JPEG", {"quality": 95, "progressive": True}, 8),
        ("RGB", "AVIF", {"quality": 95}, 12),
        ("RGB", "MPO", {"quality": 95, "save_all": True, "append_images": [OTHER]}, 8),
        ("RGB", "PNG", {"save_all": True, "append_images": [OTHER]}, 0),
        ("RGB", "WEBP", {"save_all": True, "append_images": [OTHER], "lossless": True}, 0),
        ("RGB", "GIF", {"save_all": True, "append_images": [OTHER]}, 12),
    ],
)
def test_each_format_gives_its_first_frame(mode, format, options, loss):
    assert distance(file_of(COLOUR.convert(mode), format, **options), COLOUR) <= loss


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_is_applied_once(format):
    for orientation in range(1, 9):
        expected = COLOUR.copy()
        expected.info["exif"] = exif_of(orientation)
        file = file_of(
            COLOUR, format, exif=exif_of(orientation), **({} if format == "TIFF" else {"quality": 95})
        )
        assert distance(file, ImageOps.exif_transpose(expected)) <= 12, orientation


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_broken_exif_leaves_the_pixels(format):
    clean, whole, rng = opened(file_of(COLOUR, format)).pixels(), exif_of(1), random.Random(0)
    for length in range(7, len(whole)):
        for exif in whole[:length], whole[:length] + rng.randbytes(20):
            assert distance(file_of(COLOUR, format, exif=exif), clean) == 0, exif


@pytest.mark.parametrize(
    "metadata",
    [
        chunk(b"eXIf", b"MM\0*")[:-4] + b"\0" * 4,
        chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex"),
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(b" " * (2 << 20))),
        chunk(b"iCCP", b"profile\0\7"),
    ],
    ids=["bad checksum", "bad exif as text", "large text", "bad profile"],
)
def test_a_pngs_metadata_cannot_spoil_it(metadata):
    assert distance(deep_png(DEEP, 0, metadata), Image.fromarray(GREY)) == 0


@pytest.mark.parametrize(
    ("marker", "data"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\x008BIM\4\4"), (0xEE, b"Adobe")],
)
def test_a_jpegs_metadata_cannot_spoil_it(marker, data):
    file = file_of(COLOUR, "JPEG", exif=exif_of(6))
    damaged = file[:2] + struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data + file[2:]
    assert distance(damaged, Image.open(io.BytesIO(file)).transpose(Image.Transpose.ROTATE_270)) == 0


def test_bytes_after_the_end_are_ignored():
    for format in "PNG", "JPEG":  # Phones put a film there.
        file = file_of(COLOUR, format)
        assert distance(file + random.Random(0).randbytes(999), opened(file).pixels()) == 0


@pytest.mark.parametrize(
    "encode",
    [
        lambda file: base64.encodebytes(file).decode().replace("\n", "\r\n "),
        lambda file: base64.b64encode(file).decode().rstrip("="),
        lambda file: base64.urlsafe_b64encode(file).decode(),
        lambda file: quote(base64.encodebytes(file), safe=""),
    ],
    ids=["lines", "no padding", "url-safe", "percent-encoded"],
)
def test_base64_as_libraries_write_it(encode):
    for extra in range(3):
        source = InlineImage(encode(file_of(OTHER) + b"\0" * extra), "image")
        assert PictureFile(source).pixels().tobytes() == OTHER.tobytes()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short_fails_its_check_as_it_fails_to_decode(format):
    file = file_of(noise(200, 200), format)
    picture = opened(file[: len(file) * 9 // 10])
    for read in picture.check, picture.pixels:
        with pytest.raises(ApiError, match="`image` is not a whole"):
            read()


@pytest.mark.parametrize(
    ("file", "problem"),
    [(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"), (file_of(Image.new("1", (1_000_001, 1))), "a side of")],
    ids=["heic", "thread"],
)
def test_a_refusal_names_its_cause(file, problem):
    with pytest.raises(ApiError, match=problem):
        opened(file)
