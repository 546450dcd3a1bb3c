"""What image encoders share: layers in which every patch attends to all. Every rank runs all of an encoder.

A row needs every row's keys, so a stage ends where a layer has stored them: stage 0 embeds the patches and opens
layer 0, and stage n closes layer n - 1 and opens layer n. Within a stage the rows do not depend on each other, so
it can be cut anywhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.families.vision.processing import Processing
from tf_actor.protocol.messages.to_worker import Encode, Rows
from tf_actor.protocol.pages import pages_for
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.kernels.interface import Batch, Heads, PagedCache, Sight, Weight
from tf_actor.workers.models.builder import Builder, whole

_CACHED_LAYERS = 2  # the one that a stage closes, and the one that it opens


class LayerNames(NamedTuple):
    """These are a layer's stored parts, in the order that they run."""

    attention_norm: str
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str
    up: str
    down: str


class Workspace:
    """`hidden`, `qkv`, `cache` and `rotary` are what a tile keeps between slices."""

    def __init__(self, builder: Builder, vision: Vision, *, rotates: bool = False) -> None:
        kernels, width, patches = builder.kernels, vision.hidden_size, vision.patches_in(vision.most_tokens)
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
        self.rotary = torch.zeros(patches, self.heads.width, device=kernels.device) if rotates else None


class ImageEncoder(ABC):
    """It keeps nothing of a tile but its buffers, so any steps can be timed without those before them."""

    def __init__(
        self, builder: Builder, vision: Vision, space: Workspace, prefix: str, names: LayerNames
    ) -> None:
        self._kernels, self._declared = builder.kernels, vision
        self._batches = BatchBuffers(builder.kernels, len(space.hidden))
        self._layers = [
            _Layer(builder, vision, space, index, f"{prefix}.{index}", names)
            for index in range(vision.layers)
        ]
        # Whole stages all take the same rows, which are slower to describe than a large GPU is to run.
        self._describe = lru_cache(maxsize=1)(self._describe_anew)

    def run(self, task: Encode, out: Tensor) -> None:
        """The last stage writes the tile's tokens to `out`."""
        if task.pixels:
            self._receive(task, torch.frombuffer(bytearray(task.pixels), dtype=torch.uint8))
        for stage, patches in self._declared.stages(task.rows.count, task.first_step, task.end_step):
            rows, batch = slice(patches.start, patches.stop), self._describe(patches)
            self._kernels.run(partial(self._run_stage, task, stage, rows, batch, out))

    def _describe_anew(self, patches: range) -> Batch:
        return self._batches.describe([Rows(0, patches.start, len(patches), sample=False)], sampling=False)

    def _run_stage(self, task: Encode, stage: int, rows: slice, batch: Batch, out: Tensor) -> None:
        if stage == 0:
            self._embed(task, rows)
        elif stage <= len(self._layers):
            self._layers[stage - 1].close(rows, batch, self._declared.patches_in(task.rows.count))
        if stage < len(self._layers):
            self._layers[stage].open(rows, batch)
        if stage == self._declared.stage_count - 1:
            self._merge(rows, out)

    @abstractmethod
    def rehearsals(self) -> Iterator[tuple[int, int]]:
        """Yield a tile's tokens and a number of steps, for each size that takes another variant of a kernel."""

    @abstractmethod
    def _receive(self, task: Encode, pixels: Tensor) -> None:
        """Upload the task's pixels."""

    @abstractmethod
    def _embed(self, task: Encode, rows: slice) -> None:
        """Start these patches' hidden states."""

    @abstractmethod
    def _merge(self, rows: slice, out: Tensor) -> None:
        """Write the tokens that these patches complete."""


class Normaliser:
    """It turns bytes, whose last three axes are channels, lines and columns, into the encoder's numbers.

    Each operation rounds once for each element, so torch gives the same bits at any shape.
    """

    def __init__(self, processing: Processing, device: torch.device) -> None:
        self._factor = processing.rescale_factor
        self._mean = torch.tensor(processing.image_mean, device=device).view(-1, 1, 1)
        self._deviation = torch.tensor(processing.image_std, device=device).view(-1, 1, 1)

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels.float().mul_(self._factor).sub_(self._mean).div_(self._deviation)


class Norm:
    def __init__(self, builder: Builder, vision: Vision, name: str) -> None:
        self._kernels, self._eps = builder.kernels, vision.norm_eps
        self._gain = builder.floats(f"{name}.weight", vision.hidden_size)
        self._bias = builder.floats(f"{name}.bias", vision.hidden_size)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._kernels.layer_norm(x, self._gain, self._bias, self._eps, out)


class _Layer:
    def __init__(
        self, builder: Builder, vision: Vision, space: Workspace, index: int, prefix: str, names: LayerNames
    ) -> None:
        width, inner = vision.hidden_size, vision.intermediate_size
        self._kernels, self._space, self._place = builder.kernels, space, index % _CACHED_LAYERS
        self._attention_norm = Norm(builder, vision, f"{prefix}.{names.attention_norm}")
        self._qkv = read_linear(builder, 3 * width, width, [f"{prefix}.{name}" for name in names.qkv])
        self._out = read_linear(builder, width, width, [f"{prefix}.{names.out}"])
        self._mlp_norm = Norm(builder, vision, f"{prefix}.{names.mlp_norm}")
        self._up = replace(read_linear(builder, inner, width, [f"{prefix}.{names.up}"]), gelu=True)
        self._down = read_linear(builder, width, inner, [f"{prefix}.{names.down}"])

    def open(self, rows: slice, batch: Batch) -> None:
        kernels, space = self._kernels, self._space
        self._attention_norm(space.hidden[rows], space.scratch[rows])
        kernels.linear(space.scratch[rows], self._qkv, space.qkv[rows])
        kernels.store_keys(space.qkv[rows], space.heads, space.rotary, space.cache, self._place, batch)

    def close(self, rows: slice, batch: Batch, patches: int) -> None:
        kernels, space = self._kernels, self._space
        hidden, scratch, activated = space.hidden[rows], space.scratch[rows], space.activated[rows]
        cached = space.heads, space.rotary, space.cache, self._place
        kernels.attention(space.qkv[rows], *cached, batch, scratch, Sight(length=patches))
        kernels.linear(scratch, self._out, hidden, add=True)
        self._mlp_norm(hidden, scratch)
        kernels.linear(scratch, self._up, activated)
        kernels.linear(activated, self._down, hidden, add=True)


def read_linear(
    builder: Builder, outputs: int, inputs: int, names: Sequence[str], biased: bool = True
) -> Weight:
    """The stored layers have equal shares of the outputs."""
    return builder.weight([whole(name, outputs // len(names)) for name in names], inputs, biased=biased)
