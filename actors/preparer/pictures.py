"""Cuts an image into the tiles that transformers' Idefics3 would."""

import math
from collections.abc import Iterator

from tf_actor.actors.chat.request import InlineImage
from tf_actor.actors.preparer.picture_files import PictureFile
from tf_actor.protocol.families.image_processing import ImageProcessing

Size = tuple[int, int]
"""A size is a width and then a height."""


class Picture:
    """Only its header is read until `check` or `tiles` is called."""

    def __init__(self, source: InlineImage, processing: ImageProcessing) -> None:
        self._file, self._processing = PictureFile(source), processing
        self._tile_size = processing.max_image_size.longest_edge
        self._scaled = _scaled(*self._file.size, processing.size.longest_edge)
        self.grid: Size = _grid(*self._scaled, self._tile_size) if processing.do_image_splitting else (1, 1)

    @property
    def is_split(self) -> bool:
        return self.grid != (1, 1)

    def check(self) -> None:
        """Raises the ApiError that `tiles` would, without resizing anything or keeping any pixel."""
        self._file.check()

    def tiles(self) -> Iterator[bytes]:
        """Yield the grid's tiles line by line if it is split, and then the whole picture as one."""
        (columns, rows), size, resample = self.grid, self._tile_size, self._processing.resample
        whole = self._file.pixels().resize(self._scaled, resample)
        whole = whole.resize((columns * size, rows * size), resample)
        if self.is_split:
            for top in range(0, whole.height, size):
                for left in range(0, whole.width, size):
                    yield whole.crop((left, top, left + size, top + size)).tobytes()
        yield whole.resize((size, size), resample).tobytes()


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
