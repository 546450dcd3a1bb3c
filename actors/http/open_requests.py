"""The limit on requests that are open at once, for an engine or a router."""

from collections.abc import Iterator
from contextlib import contextmanager

from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import overloaded


class OpenRequests:
    def __init__(self) -> None:
        self._count = 0

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._count >= limits.MAX_OPEN_REQUESTS:
            raise overloaded(f"{limits.MAX_OPEN_REQUESTS} requests are already open.")
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1
