"""Memory that all open requests share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tf_actor.actors.http.errors import overloaded


class Allowance:
    def __init__(self, limit: int, refusal: str) -> None:
        self._left, self._refusal = limit, refusal

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes bytes, or refuses. However the block is left, they come back."""
        taken = 0

        def take(count: int) -> None:
            nonlocal taken
            if count > self._left:
                raise overloaded(self._refusal)
            self._left -= count
            taken += count

        try:
            yield take
        finally:
            self._left += taken
