"""A checkpoint's image processor: how pictures are cut into tiles, and how pixels become numbers."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.fields import Amount, require
from tf_actor.protocol.families.vision.tiled import LONGEST_EDGE, TiledVision


class _Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=LONGEST_EDGE)]


class ImageProcessing(Struct, frozen=True, kw_only=True):
    """The defaults are transformers'."""

    size: _Edge = _Edge(1456)
    max_image_size: _Edge = _Edge(364)
    resample: Annotated[int, Meta(ge=0, le=5)] = 1
    """This names one of Pillow's filters."""
    do_image_splitting: bool = True
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: Amount = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Amount, Amount, Amount] = (0.5, 0.5, 0.5)


def read_image_processing(folder: Path, vision: TiledVision) -> ImageProcessing:
    """Newer checkpoints keep it inside the whole processor's config."""
    try:
        whole = _read(folder / "processor_config.json")
        stated = whole.get("image_processor") or _read(folder / "preprocessor_config.json")
        if not stated:
            raise ValueError("preprocessor_config.json is missing")
        processing = msgspec.convert(stated, ImageProcessing)
        for key in "do_resize", "do_rescale", "do_normalize":
            require(key, getattr(processing, key), True)
        require("max_image_size", processing.max_image_size.longest_edge, vision.tile_size)
        require("image_seq_len", whole.get("image_seq_len"), None, vision.most_tokens)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise OperatorError(f"The image processor in {folder}: {error}.") from error
    return processing


def _read(path: Path) -> dict[str, Any]:
    return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any]) if path.is_file() else {}
