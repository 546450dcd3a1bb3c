"""An encoder that takes squares of one size, into which pictures are cut."""

from typing import Any

from tf_actor.protocol.families.vision.declaration import CHANNELS, DeclaredVision

LONGEST_EDGE = 4096
"""No picture is scaled to more pixels along a side."""

_HELD_TILES = 8
_TILES_ALONG_A_PICTURE = 4


class TiledVision(DeclaredVision, frozen=True, kw_only=True):
    """It has a stage for each layer and one before them. A step is one line of patches."""

    tile_size: int

    @property
    def side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def patches(self) -> int:
        return self.side**2

    @property
    def most_tokens(self) -> int:
        return self.patches // self.merged**2

    @property
    def held_tokens(self) -> int:
        return _HELD_TILES * self.most_tokens

    @property
    def stage_count(self) -> int:
        return self.layers + 1

    @property
    def step_patches(self) -> int:
        return self.side

    def bytes_of(self, tokens: int) -> int:
        return CHANNELS * self.tile_size**2

    def pixels_for(self, tokens: int, first_step: int, end_step: int) -> range:
        return range(0 if first_step else self.bytes_of(tokens))

    def work(self, tokens: int, first_step: int, end_step: int) -> tuple[int, ...]:
        """The first stage has no attention, so it counts apart."""
        stages = (end_step - 1) // self.side - first_step // self.side + 1
        first_steps = max(0, min(end_step, self.side) - first_step)
        return 1, stages, first_steps, end_step - first_step - first_steps

    def timed_spans(self) -> list[tuple[int, int, int]]:
        side, half = self.side, -(-self.side // 2)
        spans = [(0, 1), (0, side), (side, side + 1), (side, side + half), (side - 1, side + 1)]
        return [(self.most_tokens, first, end) for first, end in spans]

    def weight_count(self, outputs: int) -> int:
        width, inner = self.hidden_size, self.intermediate_size
        ends = CHANNELS * self.patch_size**2 + self.patches + self.merged**2 * outputs
        return width * (self.layers * (4 * width + 2 * inner) + ends)

    def buffer_count(self) -> int:
        """A patch has a hidden state, scratch, qkv, two layers of keys and values, and a place in a square."""
        return self.patches * (10 * self.hidden_size + self.intermediate_size + CHANNELS * self.patch_size**2)

    def default_processor(self) -> dict[str, Any]:
        whole = min(_TILES_ALONG_A_PICTURE * self.tile_size, LONGEST_EDGE)
        return {"size": {"longest_edge": whole}, "max_image_size": {"longest_edge": self.tile_size}}
