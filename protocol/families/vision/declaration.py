"""What a kind of image encoder declares, so that the scheduler and the memory plan need know no more of it.

It turns a *tile* of pixels into the embeddings of some tokens. That takes several *stages*, each of which all the
tile's patches must pass before any starts the next. A *step* takes a few patches through one stage.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from msgspec import Struct

from tf_actor.protocol.errors import OperatorError

CHANNELS = 3


class DeclaredVision(Struct, frozen=True, tag=True):
    """The methods know a tile by the number of its tokens."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    patch_size: int
    merged: int
    """A token is made of a square of patches with this side."""
    norm_eps: float
    image_token: int

    @property
    def most_tokens(self) -> int:
        """No tile has more."""
        raise NotImplementedError

    @property
    def held_tokens(self) -> int:
        """A slot has room for so many encoded tokens."""
        raise NotImplementedError

    @property
    def stage_count(self) -> int:
        raise NotImplementedError

    @property
    def step_patches(self) -> int:
        """A stage's last step may have fewer."""
        raise NotImplementedError

    def limited_to(self, tokens: int) -> Self:
        """Apply `--max-image-tokens`, which means nothing to tiles of one size."""
        return self

    def bytes_of(self, tokens: int) -> int:
        """The size of a tile's pixels."""
        raise NotImplementedError

    def pixels_for(self, tokens: int, first_step: int, end_step: int) -> range:
        """The bytes of the tile's pixels that are sent with these steps."""
        raise NotImplementedError

    def work(self, tokens: int, first_step: int, end_step: int) -> tuple[int, ...]:
        """The amounts that these steps' time is made of."""
        raise NotImplementedError

    def timed_spans(self) -> list[tuple[int, int, int]]:
        """The tokens, first step and end step of some runs that together tell the cost of each term of `work`."""
        raise NotImplementedError

    def weight_count(self, outputs: int) -> int:
        """`outputs` is the decoder's hidden size."""
        raise NotImplementedError

    def buffer_count(self) -> int:
        """The 16-bit values that the largest tile needs while it is under way."""
        raise NotImplementedError

    def default_processor(self) -> dict[str, Any]:
        """Return a preprocessor_config.json that suits it."""
        raise NotImplementedError

    def patches_in(self, tokens: int) -> int:
        return tokens * self.merged**2

    def stage_steps(self, tokens: int) -> int:
        return -(-self.patches_in(tokens) // self.step_patches)

    def steps_for(self, tokens: int) -> int:
        return self.stage_count * self.stage_steps(tokens)

    def stages(self, tokens: int, first_step: int, end_step: int) -> Iterator[tuple[int, range]]:
        """Yield each stage that these steps touch, with the patches that they take through it."""
        steps, size, patches = self.stage_steps(tokens), self.step_patches, range(self.patches_in(tokens))
        for stage in range(first_step // steps, -(-end_step // steps)):
            start = stage * steps
            yield stage, patches[max(first_step - start, 0) * size : (end_step - start) * size]

    def probes(self) -> list[tuple[int, int, int, bytes]]:
        """These are `timed_spans`, each with its pixels."""
        return [(*span, bytes(len(self.pixels_for(*span)))) for span in self.timed_spans()]


def places_for(lengths: Iterable[int], held_tokens: int) -> Iterator[int]:
    """Each of a prompt's tiles takes the next place in its slot's room, or the first if too little is left."""
    end = 0
    for length in lengths:
        place = end if end + length <= held_tokens else 0
        end = place + length
        yield place


@contextmanager
def offering_text_only() -> Iterator[None]:
    """A checkpoint whose images cannot be served may still be of use."""
    try:
        yield
    except OperatorError as error:
        raise OperatorError(
            f"{error} With --max-image-tokens 0, the model is served without images."
        ) from error
