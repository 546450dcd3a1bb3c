"""SmolVLM's image encoder: SigLIP, and the connector to the decoder. Every rank runs all of it.

Attention here has no mask, so a row needs every row's keys. A stage therefore ends where a layer has stored
them: stage 0 embeds the patches and opens layer 0, and stage n closes layer n - 1 and opens layer n. Within a
stage the rows do not depend on each other, so it can be cut anywhere.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tf_actor.protocol.families.image_processing import read_image_processing
from tf_actor.protocol.families.spec import Vision
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache, Sight, Weight
from tf_actor.workers.models.builder import Builder, whole
from tf_actor.workers.models.rotary import no_rotation

_ROOT = "model.vision_model"
_CHANNELS = 3
_CACHED_LAYERS = 2  # the one that a stage closes, and the one that it opens


class ImageEncoder:
    def __init__(self, builder: Builder, vision: Vision) -> None:
        self._kernels, self._vision = builder.kernels, vision
        self._space = space = _Workspace(builder, vision)
        self._batches = BatchBuffers(builder.kernels, vision.patches)
        self._embedding = _PatchEmbedding(builder, vision, space)
        self._layers = [_Layer(builder, vision, space, index) for index in range(vision.layers)]
        self._connector = _Connector(builder, vision, space)

    def begin(self, pixels: bytes) -> None:
        self._embedding.load(pixels)

    def run(self, first_step: int, end_step: int, out: Tensor) -> None:
        """The last stage writes the tile's tokens to `out`."""
        side = self._vision.side
        for stage, patches in self._vision.stages(self._vision.most_tokens, first_step, end_step):
            lines = range(patches.start // side, patches.stop // side)
            rows = Rows(0, lines.start * side, len(lines) * side, sample=False)
            batch = self._batches.describe([rows], sampling=False)
            self._kernels.run(partial(self._run_stage, stage, lines, batch, out))

    def _run_stage(self, stage: int, lines: range, batch: Batch, out: Tensor) -> None:
        rows = slice(lines.start * self._vision.side, lines.stop * self._vision.side)
        if stage == 0:
            self._embedding(rows)
        else:
            self._layers[stage - 1].close(rows, batch)
        if stage < len(self._layers):
            self._layers[stage].open(rows, batch)
        else:
            self._connector(lines, out)


class _Workspace:
    """`hidden`, `qkv` and `cache` are what a tile keeps between slices."""

    def __init__(self, builder: Builder, vision: Vision) -> None:
        kernels, width, patches = builder.kernels, vision.hidden_size, vision.patches
        self.heads = Heads(vision.heads, vision.heads, width // vision.heads)
        self.hidden = builder.buffer(width, patches).zero_()
        self.qkv = builder.buffer(3 * width, patches).zero_()
        self.scratch = builder.buffer(width, patches).zero_()
        self.activated = builder.buffer(vision.intermediate_size, patches).zero_()
        pages = pages_for(patches)
        self.cache = PagedCache(
            kernels.make_pages(pages, _CACHED_LAYERS, self.heads).zero_(),
            torch.arange(pages, dtype=torch.int32, device=kernels.device).view(1, pages),
        )
        self.no_rotation = no_rotation(patches, self.heads.width, kernels.device)


class _Norm:
    def __init__(self, builder: Builder, vision: Vision, name: str) -> None:
        self._kernels, self._eps = builder.kernels, vision.norm_eps
        self._gain = builder.floats(f"{name}.weight", vision.hidden_size)
        self._bias = builder.floats(f"{name}.bias", vision.hidden_size)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._kernels.layer_norm(x, self._gain, self._bias, self._eps, out)


class _PatchEmbedding:
    def __init__(self, builder: Builder, vision: Vision, space: _Workspace) -> None:
        self._kernels, self._vision, self._space = builder.kernels, vision, space
        device, width, size = builder.kernels.device, vision.hidden_size, vision.patch_size
        processing = read_image_processing(Path(builder.load.folder), vision)
        self._factor = processing.rescale_factor
        self._mean = torch.tensor(processing.image_mean, device=device).view(-1, 1, 1)
        self._deviation = torch.tensor(processing.image_std, device=device).view(-1, 1, 1)
        shape = vision.tile_size, vision.tile_size, _CHANNELS
        self._pixels = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._patches = builder.buffer(_CHANNELS * size * size, vision.patches).zero_()
        read, name = builder.checkpoint.read, f"{_ROOT}.embeddings"
        filters = read(f"{name}.patch_embedding.weight", width, _CHANNELS, size, size)
        self._weight = builder.kernels.pack(filters.flatten(1), read(f"{name}.patch_embedding.bias", width))
        places = read(f"{name}.position_embedding.weight", vision.patches, width)[_position_ids(vision.side)]
        self._places = places.to(device, builder.kernels.activation_dtype)

    def load(self, pixels: bytes) -> None:
        source = torch.frombuffer(bytearray(pixels), dtype=torch.uint8)
        self._kernels.host.upload(self._pixels, source.view(self._pixels.shape))

    def __call__(self, rows: slice) -> None:
        self._kernels.call(partial(self._lay_out, rows))
        self._kernels.linear(self._patches[rows], self._weight, self._space.hidden[rows], add=True)

    def _lay_out(self, rows: slice) -> None:
        """Each operation rounds once for each element, so torch gives the same bits at any shape."""
        side, size = self._vision.side, self._vision.patch_size
        band = self._pixels[rows.start // side * size : rows.stop // side * size, : side * size]
        patches = band.reshape(-1, size, side, size, _CHANNELS).permute(0, 2, 4, 1, 3).flatten(0, 1)
        self._patches[rows] = ((patches.float() * self._factor - self._mean) / self._deviation).flatten(1)
        self._space.hidden[rows] = self._places[rows]


def _position_ids(side: int) -> Tensor:
    """transformers finds a patch's place in floating point. Unless `side` is a power of two, some slip by one."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    along = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
    return (along[:, None] * side + along).flatten()


class _Layer:
    def __init__(self, builder: Builder, vision: Vision, space: _Workspace, index: int) -> None:
        name, width, inner = f"{_ROOT}.encoder.layers.{index}", vision.hidden_size, vision.intermediate_size
        self._kernels, self._space, self._place = builder.kernels, space, index % _CACHED_LAYERS
        self._sight = Sight(length=vision.patches)
        self._attention_norm = _Norm(builder, vision, f"{name}.layer_norm1")
        self._qkv = _linear(builder, width, width, *(f"{name}.self_attn.{each}_proj" for each in "qkv"))
        self._out = _linear(builder, width, width, f"{name}.self_attn.out_proj")
        self._mlp_norm = _Norm(builder, vision, f"{name}.layer_norm2")
        self._up = replace(_linear(builder, inner, width, f"{name}.mlp.fc1"), gelu=True)
        self._down = _linear(builder, width, inner, f"{name}.mlp.fc2")

    def open(self, rows: slice, batch: Batch) -> None:
        kernels, space = self._kernels, self._space
        self._attention_norm(space.hidden[rows], space.scratch[rows])
        kernels.linear(space.scratch[rows], self._qkv, space.qkv[rows])
        kernels.store_keys(space.qkv[rows], space.heads, space.no_rotation, space.cache, self._place, batch)

    def close(self, rows: slice, batch: Batch) -> None:
        kernels, space = self._kernels, self._space
        hidden, scratch, activated = space.hidden[rows], space.scratch[rows], space.activated[rows]
        cached = space.heads, space.no_rotation, space.cache, self._place
        kernels.attention(space.qkv[rows], *cached, batch, scratch, self._sight)
        kernels.linear(scratch, self._out, hidden, add=True)
        self._mlp_norm(hidden, scratch)
        kernels.linear(scratch, self._up, activated)
        kernels.linear(activated, self._down, hidden, add=True)


class _Connector:
    """Makes a token of each square of patches."""

    def __init__(self, builder: Builder, vision: Vision, space: _Workspace) -> None:
        self._kernels, self._vision, self._space = builder.kernels, vision, space
        inputs, name = vision.hidden_size * vision.merged**2, "model.connector.modality_projection.proj"
        self._norm = _Norm(builder, vision, f"{_ROOT}.post_layernorm")
        self._squares = builder.buffer(inputs, vision.tile_tokens).zero_()
        self._weight = _linear(builder, builder.load.spec.hidden_size, inputs, name, biased=False)

    def __call__(self, lines: range, out: Tensor) -> None:
        """Write the tokens of the squares whose last line is among `lines`."""
        merged, across = self._vision.merged, self._vision.side // self._vision.merged
        first, end = lines.start // merged * across, lines.stop // merged * across
        if first == end:
            return
        rows = slice(first * merged**2, end * merged**2)
        normed, squares = self._space.scratch[rows], self._squares[first:end]
        self._norm(self._space.hidden[rows], normed)
        self._kernels.call(
            partial(self._regroup, torch.unflatten(normed, 0, (-1, merged, across, merged)), squares)
        )
        self._kernels.linear(squares, self._weight, out[first:end])

    @staticmethod
    def _regroup(patches: Tensor, squares: Tensor) -> None:
        squares.copy_(patches.transpose(1, 2).reshape(squares.shape))


def _linear(builder: Builder, outputs: int, inputs: int, *names: str, biased: bool = True) -> Weight:
    return builder.weight([whole(name, outputs) for name in names], inputs, biased=biased)
