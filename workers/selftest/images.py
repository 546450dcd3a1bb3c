"""The tiles that a model that sees is tested with, and the same as transformers takes them."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from tf_actor.protocol.families.vision.declaration import CHANNELS
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.processing import (
    Processing,
    read_native_processing,
    read_tiled_processing,
)
from tf_actor.protocol.families.vision.tiled import TiledVision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import Encode

_SHAPES, _SMALL_SHAPES = ((10, 7), (3, 5)), ((3, 3), (1, 2))
"""These are columns and rows of tokens. The largest has more patches than a segment has keys."""
_LONG_PROMPT = 200


def tiles_for(vision: Vision | None, prompt_length: int) -> list[Tile]:
    """They lie near the prompt's start, with a token before each, and a slot has room for them all."""
    if vision is None:
        return []
    shapes = _SHAPES if prompt_length >= _LONG_PROMPT else _SMALL_SHAPES
    tiles, place = list[Tile](), 0
    for columns, rows in shapes if isinstance(vision, NativeVision) else [(vision.most_tokens, 1)]:
        pixels = random.Random(place).randbytes(vision.bytes_of(columns * rows))
        tiles.append(Tile(place + len(tiles) + 1, columns * rows, b"", pixels, columns, place))
        place += columns * rows
    return tiles


def encodings(vision: Vision, slot: int, tiles: Sequence[Tile], *, sliced: bool) -> Iterator[Encode]:
    """Slices end in the middle of stages."""
    for tile in tiles:
        steps = vision.steps_for(tile.length)
        cuts = range(0, steps, max(1, vision.stage_steps(tile.length) - 1) if sliced else steps)
        yield from (Encode.of(0, slot, tile, vision, range(*span)) for span in pairwise([*cuts, steps]))


def reference_inputs(folder: Path, vision: Vision | None, prompt_length: int) -> dict[str, Tensor]:
    tiles = tiles_for(vision, prompt_length)
    match vision:
        case TiledVision():
            pixels = _normalised(tiles, vision.tile_size, read_tiled_processing(folder, vision))
            return {"pixel_values": pixels[None]}
        case NativeVision():
            return _native_inputs(folder, vision, tiles, prompt_length)
    return {}


def _native_inputs(folder: Path, vision: NativeVision, tiles: list[Tile], length: int) -> dict[str, Tensor]:
    frame = _normalised(tiles, vision.patch_size, read_native_processing(folder, vision))
    grids = [[1, tile.length // tile.columns * vision.merged, tile.columns * vision.merged] for tile in tiles]
    is_image = [any(tile.position <= at < tile.end for tile in tiles) for at in range(length)]
    return {
        "pixel_values": torch.stack([frame] * vision.frames, dim=2).flatten(1),
        "image_grid_thw": torch.tensor(grids),
        "mm_token_type_ids": torch.tensor([is_image]).int(),
    }


def _normalised(tiles: list[Tile], side: int, processing: Processing) -> Tensor:
    """[squares, channels, side, side]."""
    pixels = torch.tensor([*b"".join(tile.pixels for tile in tiles)]).view(-1, side, side, CHANNELS)
    centred = pixels * processing.rescale_factor - torch.tensor(processing.image_mean)
    return (centred / torch.tensor(processing.image_std)).movedim(-1, 1)
