"""Scales a picture and makes tiles of it, as transformers' image processors would."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tf_actor.actors.chat.request import InlineImage
from tf_actor.actors.preparer.picture_files import PictureFile
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.processing import NativeProcessing, TiledProcessing
from tf_actor.protocol.families.vision.tiled import TiledVision

Size = tuple[int, int]
"""A size is a width and then a height."""


class Picture(ABC):
    """Only its header is read until `check` or `tiles` is called."""

    tile_shape: Size
    """Each of its tiles has so many columns and rows of tokens."""

    def __init__(self, source: InlineImage) -> None:
        self._file = PictureFile(source)

    @property
    def tile_tokens(self) -> int:
        return math.prod(self.tile_shape)

    def check(self) -> None:
        """Raises the ApiError that `tiles` would, without resizing anything or keeping any pixel."""
        self._file.check()

    @abstractmethod
    def tiles(self) -> Iterator[bytes]:
        """Yield the pixels of each."""


class NativePicture(Picture):
    def __init__(self, source: InlineImage, vision: NativeVision, processing: NativeProcessing) -> None:
        super().__init__(source)
        self._vision, self._resample = vision, processing.resample
        most = min(
            processing.max_pixels or processing.size.longest_edge, vision.token_limit * vision.token_side**2
        )
        least = min(processing.min_pixels or processing.size.shortest_edge, most)
        self.tile_shape = _within(
            _in_squares(self._file.size, vision.token_side, least, most), vision.token_limit
        )

    def tiles(self) -> Iterator[bytes]:
        """Its one tile has the tokens line by line, a token's patches line by line, and so a patch's pixels."""
        (columns, rows), vision = self.tile_shape, self._vision
        scaled = self._file.pixels().resize(
            (columns * vision.token_side, rows * vision.token_side), self._resample
        )
        square = vision.merged, vision.patch_size
        yield (
            np.asarray(scaled)
            .reshape(rows, *square, columns, vision.merged, -1)
            .transpose(0, 3, 1, 4, 2, 5)
            .tobytes()
        )


class TiledPicture(Picture):
    def __init__(self, source: InlineImage, vision: TiledVision, processing: TiledProcessing) -> None:
        super().__init__(source)
        self._tile_size, self._resample = vision.tile_size, processing.resample
        self._scaled = _scaled(*self._file.size, processing.size.longest_edge)
        self.grid: Size = _grid(*self._scaled, self._tile_size) if processing.do_image_splitting else (1, 1)
        self.tile_shape = vision.side // vision.merged, vision.side // vision.merged

    @property
    def is_split(self) -> bool:
        return self.grid != (1, 1)

    def tiles(self) -> Iterator[bytes]:
        """Yield the grid's tiles line by line if it is split, and then the whole picture as one."""
        (columns, rows), size, resample = self.grid, self._tile_size, self._resample
        whole = self._file.pixels().resize(self._scaled, resample)
        whole = whole.resize((columns * size, rows * size), resample)
        if self.is_split:
            for top in range(0, whole.height, size):
                for left in range(0, whole.width, size):
                    yield whole.crop((left, top, left + size, top + size)).tobytes()
        yield whole.resize((size, size), resample).tobytes()


def _in_squares(size: Size, side: int, least: int, most: int) -> list[int]:
    """Round each edge to whole squares, and scale both if the pixels would be too many or too few.

    The floating point is transformers', since it decides the size.
    """
    area, nearest = math.prod(size), [round(edge / side) for edge in size]
    if (rounded_area := math.prod(nearest) * side**2) > most:
        return [max(1, math.floor(edge / math.sqrt(area / most) / side)) for edge in size]
    if rounded_area < least:
        return [math.ceil(edge * math.sqrt(least / area) / side) for edge in size]
    return nearest


def _within(edges: list[int], tokens: int) -> Size:
    """Rounding up can pass the limit, and so can a picture that is thinner than one square."""
    columns, rows = edges
    shorter = min(columns, rows, math.isqrt(tokens))
    longer = min(max(columns, rows), tokens // shorter)
    return (longer, shorter) if columns >= rows else (shorter, longer)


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
