"""Qwen3.5's image encoder by itself, beside transformers' image processor and vision model."""

import base64
from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from tests.support.pictures import file_of, noise, spec_with_tower
from tf_actor.actors.chat.request import InlineImage
from tf_actor.actors.preparer.pictures import NativePicture
from tf_actor.protocol.families.vision.processing import read_native_processing
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import Encode, Load
from tf_actor.workers.checkpoint import Naming
from tf_actor.workers.kernels.vision import VisionKernels
from tf_actor.workers.models.builder import Builder, open_weights
from tf_actor.workers.models.qwen3_5.tower import Tower
from tf_actor.workers.peers import Peers
from tf_actor.workers.selftest.checkpoints.vision import TINY_TOWER, randomise_tower, write_native_processor

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
"""They are shares of the largest output. Even beside float32, keys and values have 16 bits."""


class Pair:
    """Our tower and transformers', with the same weights."""

    def __init__(self, kernels, folder, **changes):
        from transformers import Qwen2VLImageProcessorPil, Qwen3_5VisionConfig, Qwen3_5VisionModel

        spec = spec_with_tower(**changes)
        self.kernels, self.folder, self.width = kernels, folder, spec.hidden_size
        self.vision = spec.vision.limited_to(120)
        self.reference = Qwen3_5VisionModel(
            Qwen3_5VisionConfig(**TINY_TOWER | changes, out_hidden_size=self.width)
        )
        randomise_tower(self.reference, torch.Generator().manual_seed(0))
        stored = {name: each.bfloat16() for name, each in self.reference.state_dict().items()}
        self.reference.load_state_dict(stored)
        save_file(
            {f"model.visual.{name}": each for name, each in stored.items()}, folder / "model.safetensors"
        )
        write_native_processor(folder)
        sizes = {"merge_size": self.vision.merged, "temporal_patch_size": self.vision.frames}
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder, **sizes)
        load = Load(str(folder), replace(spec, vision=self.vision), 64, 1, 64, 64, threads=2)
        self.tower = Tower(
            Builder(kernels, open_weights(load, kernels, Naming(), None), load, Peers()), self.vision
        )

    def tile_of(self, image):
        source = InlineImage(base64.b64encode(file_of(image)).decode(), "")
        picture = NativePicture(source, self.vision, read_native_processing(self.folder, self.vision))
        return Tile(0, picture.tile_tokens, b"", *picture.tiles(), picture.tile_shape[0])

    def ours(self, image, steps=10**6):
        tile = self.tile_of(image)
        out = torch.zeros(
            tile.length, self.width, dtype=self.kernels.activation_dtype, device=self.kernels.device
        )
        end = self.vision.steps_for(tile.length)
        for span in pairwise([*range(0, end, steps), end]):
            self.tower.run(Encode.of(0, 0, tile, self.vision, range(*span)), out)
        return out.float().cpu()

    @torch.no_grad()
    def assert_agrees(self, image, ours):
        inputs = self.processor(image, return_tensors="pt")
        theirs = self.reference(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        error = (ours - theirs).abs().max() / theirs.abs().max()
        print(f"{len(ours)} tokens differ by {error:.5f} of the largest value.")
        assert error < TOLERANCES[self.kernels.activation_dtype]


def test_a_picture_gives_the_tokens_of_transformers_however_it_is_cut(kernels, tmp_path):
    pair, picture = Pair(kernels, tmp_path, depth=1), noise(41, 17)
    whole = pair.ours(picture)
    pair.assert_agrees(picture, whole)
    pair.ours(noise(16, 16))
    assert torch.equal(pair.ours(picture, steps=1), whole)


@pytest.mark.cases_without_gpu(0)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"spatial_merge_size": 3, "temporal_patch_size": 1, "num_heads": 3, "num_position_embeddings": 49},
        {
            "spatial_merge_size": 1,
            "hidden_size": 144,
            "rope_parameters": {"rope_type": "axial", "rope_theta": 50.0},
        },
    ],
    ids=["published", "larger squares", "wider heads"],
)
def test_pictures_of_any_shape_follow_each_other(kernels, tmp_path, changes):
    pair = Pair(kernels, tmp_path, **changes)
    pair.processor.size.longest_edge = min(pair.processor.size.longest_edge, 120 * pair.vision.token_side**2)
    for picture in noise(300, 200), noise(5, 3), noise(9, 130), noise(200, 8):
        whole = pair.ours(picture)
        pair.assert_agrees(picture, whole)
        assert all(torch.equal(pair.ours(picture, steps), whole) for steps in (1, 7))


def test_the_mergers_gelu_is_not_the_tanh_form(kernels):
    x = torch.linspace(-12, 12, 3 * 1100).view(3, -1).to(kernels.device, kernels.activation_dtype)
    together, apart = x.clone(), x.clone()
    kernels.run(lambda: VisionKernels.of(kernels).exact_gelu(together))
    kernels.run(lambda: [VisionKernels.of(kernels).exact_gelu(row[None]) for row in apart])
    expected = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(together.double(), expected, atol=2e-6, rtol=torch.finfo(x.dtype).eps)
    assert torch.equal(apart, together)
