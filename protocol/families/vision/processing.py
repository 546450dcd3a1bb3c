"""A checkpoint's image processor: the size that pictures are scaled to, and how pixels become numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.fields import Amount, Count, require
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.tiled import LONGEST_EDGE, TiledVision

_Filter = Annotated[int, Meta(ge=0, le=5)]
"""This names one of Pillow's."""
_Means = tuple[float, float, float]
_Deviations = tuple[Amount, Amount, Amount]


class Processing(Struct, frozen=True, kw_only=True):
    """The defaults, here and in the subclasses, are transformers'."""

    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: Amount = 1 / 255
    image_mean: _Means = (0.5, 0.5, 0.5)
    image_std: _Deviations = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        for key in "do_resize", "do_rescale", "do_normalize":
            require(key, getattr(self, key), True)


class _Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=LONGEST_EDGE)]


class TiledProcessing(Processing, frozen=True, kw_only=True):
    size: _Edge = _Edge(1456)
    max_image_size: _Edge = _Edge(364)
    resample: _Filter = 1
    do_image_splitting: bool = True


class _Areas(Struct, frozen=True):
    """Despite their names, these count all of a picture's pixels."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class NativeProcessing(Processing, frozen=True, kw_only=True):
    size: _Areas = _Areas()
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    """These two are older names, which override `size`."""
    resample: _Filter = 3
    image_mean: _Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: _Deviations = (0.26862954, 0.26130258, 0.27577711)


def read_tiled_processing(folder: Path, vision: TiledVision) -> TiledProcessing:
    with _blaming(folder):
        if not (stated := _stated(folder)):
            raise ValueError("preprocessor_config.json is missing")
        processing = msgspec.convert(stated, TiledProcessing)
        require("max_image_size", processing.max_image_size.longest_edge, vision.tile_size)
        length = _read(folder / "processor_config.json").get("image_seq_len")
        require("image_seq_len", length, None, vision.most_tokens)
    return processing


def read_native_processing(folder: Path, vision: NativeVision) -> NativeProcessing:
    """Saving only a model and its tokenizer leaves the processor out, so a checkpoint may have none."""
    with _blaming(folder):
        stated = _stated(folder) or vision.default_processor()
        sizes = {
            "patch_size": vision.patch_size,
            "merge_size": vision.merged,
            "temporal_patch_size": vision.frames,
        }
        for key, size in sizes.items():
            if stated.get(key, size) != size:
                raise ValueError(f"{key} is {stated[key]!r}, but config.json's encoder has {size}")
        return msgspec.convert(stated, NativeProcessing)


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise OperatorError(f"The image processor in {folder}: {error}.") from error


def _stated(folder: Path) -> dict[str, Any]:
    """Newer checkpoints keep it inside the whole processor's config."""
    inner = _read(folder / "processor_config.json").get("image_processor")
    return msgspec.convert(inner or _read(folder / "preprocessor_config.json"), dict[str, Any])


def _read(path: Path) -> dict[str, Any]:
    return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any]) if path.is_file() else {}
