"""The hook by which a model reads inputs on the host, besides its tokens."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_worker import Open, Prepare, Rows


class HostInputs:
    """Most models have none, so every method here does nothing."""

    layers: Collection[int] = ()
    """The runner calls `upload` before each of these runs."""
    nbytes = 0
    """No upload is larger."""

    def open(self, request: Open) -> None:
        """A slot has a new request."""

    def read_ahead(self, order: Prepare) -> list[Future[None]]:
        """Start reading the inputs of some of a prompt's rows in the background."""
        return []

    def upload(self, layer: int, groups: Sequence[Rows]) -> None:
        """Put these rows' inputs where the layer finds them."""

    def finish(self, rows: Rows, draws: Callable[[], Sequence[SampledToken]]) -> None:
        """These rows have passed the last layer. `draws` waits for the device."""

    def see_draws(self, slots: set[int]) -> None:
        """These slots' latest tokens can now be read without waiting."""
