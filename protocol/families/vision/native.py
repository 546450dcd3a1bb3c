"""An encoder that takes a whole picture as one tile, at its own resolution."""

from typing import Any, Self

from msgspec.structs import replace

from tf_actor.protocol.families.vision.declaration import CHANNELS, DeclaredVision
from tf_actor.protocol.settings import DEFAULT_IMAGE_TOKENS

_STEP_PATCHES = 32  # Kernels take rows in blocks, and a part of a block costs as much as a whole one.
_TIMED_STEPS = 16
_USUAL_TOKENS = 64, 16_384
"""Published processors scale a picture into this range."""


class NativeVision(DeclaredVision, frozen=True, kw_only=True):
    """It has a stage for each layer, one before them, and one that merges patches. A step is a few tokens' patches.

    Every patch attends to all the others, so the same step takes longer in a larger picture.
    """

    frames: int
    """The patch embedding takes so many frames, and a picture stands for them all."""
    table_side: int
    """The learned positions are a square with this side, which is stretched over each picture."""
    rope_theta: float
    token_limit: int = DEFAULT_IMAGE_TOKENS

    @property
    def token_side(self) -> int:
        """A token covers a square with so many pixels along a side."""
        return self.merged * self.patch_size

    @property
    def patch_inputs(self) -> int:
        return CHANNELS * self.frames * self.patch_size**2

    @property
    def most_tokens(self) -> int:
        return self.token_limit

    @property
    def held_tokens(self) -> int:
        return self.token_limit

    @property
    def stage_count(self) -> int:
        return self.layers + 2

    @property
    def step_patches(self) -> int:
        return self.patches_in(self._step_tokens)

    @property
    def _step_tokens(self) -> int:
        return max(1, _STEP_PATCHES // self.merged**2)

    def limited_to(self, tokens: int) -> Self:
        return replace(self, token_limit=tokens)

    def bytes_of(self, tokens: int) -> int:
        return tokens * CHANNELS * self.token_side**2

    def pixels_for(self, tokens: int, first_step: int, end_step: int) -> range:
        """They lie patch by patch, and each step of the first stage brings its own."""
        size = self.bytes_of(self._step_tokens)
        return range(self.bytes_of(tokens))[first_step * size : end_step * size]

    def work(self, tokens: int, first_step: int, end_step: int) -> tuple[int, ...]:
        """Tasks, stages, patches in the first stage, in layers and in the last, and pairs of a query and a key."""
        steps, patches = self.stage_steps(tokens), self.patches_in(tokens)
        first, end = (
            step // steps * patches + step % steps * self.step_patches for step in (first_step, end_step)
        )
        embedded = max(0, min(end, patches) - first)
        merged = max(0, end - max(first, (self.layers + 1) * patches))
        in_layers = end - first - embedded - merged
        stages = (end_step - 1) // steps - first_step // steps + 1
        return 1, stages, embedded, in_layers, merged, in_layers * patches

    def timed_spans(self) -> list[tuple[int, int, int]]:
        """The same steps in a small and in the largest picture show what attention costs."""
        small, large = min(self.token_limit, _TIMED_STEPS * self._step_tokens), self.token_limit
        steps, last, deep = self.stage_steps(small), self.steps_for(small), self.stage_steps(large)
        spans = [(0, 1), (0, steps), (steps, steps + 1), (steps, 2 * steps), (steps - 1, steps + 1)]
        spans += [(last - steps, last)]
        return [*((small, *span) for span in spans), (large, deep, deep + 1), (large, deep, deep + steps)]

    def weight_count(self, outputs: int) -> int:
        width, square = self.hidden_size, self.hidden_size * self.merged**2
        layers = self.layers * (4 * width + 2 * self.intermediate_size)
        return width * (layers + self.patch_inputs + self.table_side**2) + square * (square + outputs)

    def buffer_count(self) -> int:
        """A patch has a hidden state, scratch, qkv, two layers of keys and values, and two places in the merger.

        Its angles, and three results on the way to its position's embedding, are in float32.
        """
        floats = self.hidden_size // self.heads + 3 * self.hidden_size
        values = 11 * self.hidden_size + self.intermediate_size + self.patch_inputs + 2 * floats
        return self.patches_in(self.token_limit) * values + self.bytes_of(self.token_limit) // 2

    def default_processor(self) -> dict[str, Any]:
        least, most = (tokens * self.token_side**2 for tokens in _USUAL_TOKENS)
        halves = [0.5] * CHANNELS
        return {
            "size": {"shortest_edge": least, "longest_edge": most},
            "image_mean": halves,
            "image_std": halves,
        }
