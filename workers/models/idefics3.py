"""SmolVLM's image encoder: SigLIP, and the connector to the decoder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tf_actor.protocol.families.vision.declaration import CHANNELS
from tf_actor.protocol.families.vision.processing import read_tiled_processing
from tf_actor.protocol.families.vision.tiled import TiledVision
from tf_actor.protocol.messages.to_worker import Encode
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.vision import ImageEncoder, LayerNames, Norm, Normaliser, Workspace, read_linear

_ROOT = "model.vision_model"
_QKV = tuple(f"self_attn.{each}_proj" for each in "qkv")
_NAMES = LayerNames("layer_norm1", _QKV, "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")


class Siglip(ImageEncoder):
    def __init__(self, builder: Builder, vision: TiledVision) -> None:
        self._vision, space = vision, Workspace(builder, vision)
        self._embedding = _PatchEmbedding(builder, vision, space)
        super().__init__(builder, vision, space, f"{_ROOT}.encoder.layers", _NAMES)
        self._connector = _Connector(builder, vision, space)

    def rehearsals(self) -> Iterator[tuple[int, int]]:
        vision = self._vision
        sizes = {-(-rows // vision.side) for rows in self._kernels.warm_up_chunks(vision.patches)}
        return ((vision.most_tokens, lines) for lines in sorted(sizes | {vision.merged}))

    def _receive(self, task: Encode, pixels: Tensor) -> None:
        self._kernels.host.upload(self._embedding.pixels, pixels.view(self._embedding.pixels.shape))

    def _embed(self, task: Encode, rows: slice) -> None:
        self._embedding(rows)

    def _merge(self, rows: slice, out: Tensor) -> None:
        self._connector(range(rows.start // self._vision.side, rows.stop // self._vision.side), out)


class _PatchEmbedding:
    def __init__(self, builder: Builder, vision: TiledVision, space: Workspace) -> None:
        self._kernels, self._vision, self._space = builder.kernels, vision, space
        device, width, size = builder.kernels.device, vision.hidden_size, vision.patch_size
        self._normalised = Normaliser(read_tiled_processing(Path(builder.load.folder), vision), device)
        shape = vision.tile_size, vision.tile_size, CHANNELS
        self.pixels = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._patches = builder.buffer(CHANNELS * size * size, vision.patches).zero_()
        read, name = builder.checkpoint.read, f"{_ROOT}.embeddings"
        filters = read(f"{name}.patch_embedding.weight", width, CHANNELS, size, size)
        self._weight = builder.kernels.pack(filters.flatten(1), read(f"{name}.patch_embedding.bias", width))
        places = read(f"{name}.position_embedding.weight", vision.patches, width)[_position_ids(vision.side)]
        self._places = places.to(device, builder.kernels.activation_dtype)

    def __call__(self, rows: slice) -> None:
        self._kernels.call(partial(self._lay_out, rows))
        self._kernels.linear(self._patches[rows], self._weight, self._space.hidden[rows], add=True)

    def _lay_out(self, rows: slice) -> None:
        side, size = self._vision.side, self._vision.patch_size
        band = self.pixels[rows.start // side * size : rows.stop // side * size, : side * size]
        patches = band.reshape(-1, size, side, size, CHANNELS).permute(0, 2, 4, 1, 3).flatten(0, 1)
        self._patches[rows] = self._normalised(patches).flatten(1)
        self._space.hidden[rows] = self._places[rows]


def _position_ids(side: int) -> Tensor:
    """transformers finds a patch's place in floating point. Unless `side` is a power of two, some slip by one."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    along = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
    return (along[:, None] * side + along).flatten()


class _Connector:
    """Makes a token of each square of patches."""

    def __init__(self, builder: Builder, vision: TiledVision, space: Workspace) -> None:
        self._kernels, self._vision, self._space = builder.kernels, vision, space
        inputs, name = vision.hidden_size * vision.merged**2, "model.connector.modality_projection.proj"
        self._norm = Norm(builder, vision, f"{_ROOT}.post_layernorm")
        self._squares = builder.buffer(inputs, vision.most_tokens).zero_()
        self._weight = read_linear(builder, builder.load.spec.hidden_size, inputs, [name], biased=False)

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
