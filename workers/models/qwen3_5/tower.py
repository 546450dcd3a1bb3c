"""Qwen3.5's image encoder. A token's patches are consecutive rows, and the tokens run line by line."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tf_actor.protocol.families.vision.declaration import CHANNELS
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.processing import read_native_processing
from tf_actor.protocol.messages.to_worker import Encode
from tf_actor.workers.kernels.vision import VisionKernels
from tf_actor.workers.models.builder import Builder
from tf_actor.workers.models.vision import ImageEncoder, LayerNames, Norm, Normaliser, Workspace, read_linear

_ROOT = "model.visual"
_NAMES = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")


class Tower(ImageEncoder):
    def __init__(self, builder: Builder, vision: NativeVision) -> None:
        self._vision, space = vision, Workspace(builder, vision, rotates=True)
        self._positions = _Positions(builder, vision, space)
        self._embedding = _PatchEmbedding(builder, vision, space)
        super().__init__(builder, vision, space, f"{_ROOT}.blocks", _NAMES)
        self._merger = _Merger(builder, vision, space)

    def rehearsals(self) -> Iterator[tuple[int, int]]:
        """The layers have a row for each patch, and the merger one for each token."""
        vision, sizes = self._vision, self._kernels.warm_up_chunks
        by_patches = (
            max(1, rows // vision.merged**2) for rows in sizes(vision.patches_in(vision.most_tokens))
        )
        for tokens in sorted({1, *by_patches, *sizes(vision.most_tokens)}):
            yield tokens, vision.stage_steps(tokens)

    def _receive(self, task: Encode, pixels: Tensor) -> None:
        first = self._vision.pixels_for(task.rows.count, task.first_step, task.end_step).start
        self._kernels.host.upload(self._embedding.pixels.view(-1)[first : first + len(pixels)], pixels)

    def _embed(self, task: Encode, rows: slice) -> None:
        self._kernels.call(
            partial(self._positions.write, task.columns, task.rows.count // task.columns, rows)
        )
        self._embedding.add(rows)

    def _merge(self, rows: slice, out: Tensor) -> None:
        self._merger(rows, out)


class _Positions:
    """A patch's line and column choose its learned embedding, and each turns half of its queries' pairs.

    Each operation here rounds once for each element, so torch gives the same bits however the rows are cut.
    """

    def __init__(self, builder: Builder, vision: NativeVision, space: Workspace) -> None:
        self._vision, self._space, self._device = vision, space, builder.kernels.device
        side, half = vision.table_side, space.heads.width // 2
        table = builder.floats(f"{_ROOT}.pos_embed.weight", side**2, vision.hidden_size)
        self._table = table.view(side, side, -1)
        frequencies = 1.0 / vision.rope_theta ** (torch.arange(0, half, 2).float() / half)
        angles = torch.outer(torch.arange(vision.most_tokens * vision.merged).float(), frequencies).double()
        self._turns = torch.stack([angles.cos(), angles.sin()], dim=1).to(self._device, torch.float32)
        """[lines or columns, cosine and sine, frequencies]."""

    def write(self, columns: int, lines: int, rows: slice) -> None:
        """Start these patches' hidden states, and fill in their angles. `columns` and `lines` count tokens."""
        assert self._space.rotary is not None
        merged, patches = self._vision.merged, torch.arange(rows.start, rows.stop, device=self._device)
        token, inside = patches // merged**2, patches % merged**2
        line, column = (
            token // columns * merged + inside // merged,
            token % columns * merged + inside % merged,
        )
        self._space.rotary[rows] = torch.cat([self._turns[line], self._turns[column]], dim=2).flatten(1)
        (top, bottom, down), (left, right, across) = (
            self._between(line, lines * merged),
            self._between(column, columns * merged),
        )
        upper = _blend(self._table[top, left], self._table[top, right], across)
        lower = _blend(self._table[bottom, left], self._table[bottom, right], across)
        self._space.hidden[rows] = _blend(upper, lower, down)

    def _between(self, places: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Stretch the table over `count` places. Return the entries around each, and its share of the way between."""
        last, spans = self._vision.table_side - 1, max(1, count - 1)
        before, rest = places * last // spans, places * last % spans
        return before, (before + 1).clamp(max=last), (rest.float() * (1 / spans))[:, None]


def _blend(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    """Both are overwritten. `torch.lerp` would fuse its rounding in some rows and not in others."""
    return first.add_(second.sub_(first).mul_(share))


class _PatchEmbedding:
    def __init__(self, builder: Builder, vision: NativeVision, space: Workspace) -> None:
        self._kernels, self._frames, self._space = builder.kernels, vision.frames, space
        device, width, size = builder.kernels.device, vision.hidden_size, vision.patch_size
        self._normalised = Normaliser(read_native_processing(Path(builder.load.folder), vision), device)
        self.pixels = torch.zeros(len(space.hidden), size, size, CHANNELS, dtype=torch.uint8, device=device)
        self._patches = builder.buffer(vision.patch_inputs, len(space.hidden)).zero_()
        read, name = builder.checkpoint.read, f"{_ROOT}.patch_embed.proj"
        filters = read(f"{name}.weight", width, CHANNELS, vision.frames, size, size)
        self._weight = builder.kernels.pack(filters.flatten(1), read(f"{name}.bias", width))

    def add(self, rows: slice) -> None:
        self._kernels.call(partial(self._lay_out, rows))
        self._kernels.linear(self._patches[rows], self._weight, self._space.hidden[rows], add=True)

    def _lay_out(self, rows: slice) -> None:
        frame = self._normalised(self.pixels[rows].permute(0, 3, 1, 2)).flatten(2)
        torch.unflatten(self._patches[rows], 1, (CHANNELS, self._frames, -1)).copy_(frame[:, :, None])


class _Merger:
    """An MLP makes a token of each square of patches."""

    def __init__(self, builder: Builder, vision: NativeVision, space: Workspace) -> None:
        self._kernels, self._space, self._square = builder.kernels, space, vision.merged**2
        width, name = vision.hidden_size * self._square, f"{_ROOT}.merger"
        self._norm = Norm(builder, vision, f"{name}.norm")
        self._up = read_linear(builder, width, width, [f"{name}.linear_fc1"])
        self._down = read_linear(builder, builder.load.spec.hidden_size, width, [f"{name}.linear_fc2"])
        self._normed = space.hidden.new_zeros(space.hidden.shape)
        """Its rows have no padding, so a square's are one row of the MLP's."""
        self._activated = builder.buffer(width, vision.most_tokens).zero_()

    def __call__(self, rows: slice, out: Tensor) -> None:
        kernels, tokens = self._kernels, slice(rows.start // self._square, rows.stop // self._square)
        activated = self._activated[tokens]
        self._norm(self._space.hidden[rows], self._normed[rows])
        kernels.linear(self._normed[rows].view(activated.shape), self._up, activated)
        VisionKernels.of(kernels).exact_gelu(activated)
        kernels.linear(activated, self._down, out[tokens])
