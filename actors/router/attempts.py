"""Which backends a request may still be sent to. Time comes in with each call."""

from tf_actor.actors.router.backends import Backend

MAX_ATTEMPTS = 4
RESUME_SECONDS = 30.0
"""How long a stream waits for a backend that can go on with it."""


class Attempts:
    """It counts attempts since the request last made progress."""

    def __init__(self) -> None:
        self._tried: set[tuple[Backend, int]] = set()
        self._unable: set[tuple[Backend, int]] = set()
        self._accepted = 0
        self._waiting_since: float | None = None

    def allow(self, backend: Backend) -> bool:
        """A backend that has restarted counts as another."""
        is_fresh = _life(backend) not in self._tried and not self.is_unable(backend)
        return is_fresh and max(len(self._tried), self._accepted) < MAX_ATTEMPTS

    def is_unable(self, backend: Backend) -> bool:
        return _life(backend) in self._unable

    def note_start(self, backend: Backend) -> None:
        self._tried.add(_life(backend))

    def note_acceptance(self) -> None:
        """Acceptances outlast a wait, so that a request which kills its backends is given up."""
        self._accepted += 1

    def note_inability(self, backend: Backend) -> None:
        self._unable.add(_life(backend))

    def note_progress(self, backend: Backend) -> None:
        self._tried, self._accepted, self._waiting_since = {_life(backend)}, 0, None

    def start_again(self, now: float) -> bool:
        """Returns whether to ask the backends again after a pause."""
        self._tried.clear()
        self._waiting_since = now if self._waiting_since is None else self._waiting_since
        return self._accepted < MAX_ATTEMPTS and now - self._waiting_since < RESUME_SECONDS


def _life(backend: Backend) -> tuple[Backend, int]:
    return backend, backend.lives
