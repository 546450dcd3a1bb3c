"""The tiles that a model that sees is tested with, and the same as transformers takes them."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from tf_actor.protocol.families.image_processing import read_image_processing
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import Encode


def tiles_for(vision: Vision | None, prompt_length: int) -> list[Tile]:
    """They lie near the prompt's start, and a slot has room for them all."""
    if vision is None:
        return []
    return [Tile(1, vision.most_tokens, b"", random.Random(0).randbytes(vision.bytes_of(vision.most_tokens)))]


def encodings(vision: Vision, slot: int, tiles: Sequence[Tile], *, sliced: bool) -> Iterator[Encode]:
    """Slices end in the middle of stages."""
    for tile in tiles:
        steps = vision.steps_for(tile.length)
        cuts = range(0, steps, max(1, vision.stage_steps(tile.length) - 1) if sliced else steps)
        yield from (Encode.of(0, slot, tile, vision, range(*span)) for span in pairwise([*cuts, steps]))


def reference_inputs(folder: Path, vision: Vision | None, prompt_length: int) -> dict[str, Tensor]:
    if vision is None:
        return {}
    processing, (tile,) = read_image_processing(folder, vision), tiles_for(vision, prompt_length)
    pixels = torch.tensor(list(tile.pixels)).view(1, 1, vision.tile_size, vision.tile_size, -1)
    centred = pixels * processing.rescale_factor - torch.tensor(processing.image_mean)
    return {"pixel_values": (centred / torch.tensor(processing.image_std)).movedim(-1, 2)}
