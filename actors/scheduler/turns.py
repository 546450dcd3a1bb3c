"""Whose prompt goes first.

Callers share the prefill time evenly, and each one's shortest prompt goes first. A prompt that needs less
than a head start is served ahead of its caller's turn, so it overtakes at once. The oldest prompt is owed
a share of whatever overtakes it, so it never starves.
"""

from collections.abc import Callable, Sequence

from tf_actor.actors.scheduler.queue import Rank
from tf_actor.actors.scheduler.request import Request

_OLDEST_PROMPT_SHARE = 0.2
_HEAD_START = 10  # A prompt that needs less than so many reaction times overtakes at once.
_LARGEST_DEBT = 0.3  # The oldest prompt goes first once it is owed this share of the reaction time.


class Turns:
    """`reaction` is the time within which a cancel or a newcomer is seen."""

    def __init__(self) -> None:
        self._owed_to_oldest = 0.0

    def rank(
        self, prompts: Sequence[Request], remaining: Callable[[Request], float], reaction: float
    ) -> list[Rank]:
        favoured, head_start = self._favoured(prompts, reaction), _HEAD_START * reaction

        def rank(request: Request) -> Rank:
            seconds = remaining(request)
            turn = request.caller.service + min(seconds, head_start)
            return request.generation.priority, request is not favoured, turn, seconds

        return list(map(rank, prompts))

    def note_service(
        self, seconds: float, served: Sequence[Request], prompts: Sequence[Request], reaction: float
    ) -> None:
        """So many seconds of prefill were sent for `served`, out of `prompts`."""
        if self._favoured(prompts, reaction) not in served:  # What is owed does not use up its caller's turn.
            for request in served:
                request.caller.service += seconds / len(served)
        if _oldest(prompts) in served:
            self._owed_to_oldest = max(0.0, self._owed_to_oldest - seconds)
        else:
            self._owed_to_oldest += seconds * _OLDEST_PROMPT_SHARE / (1 - _OLDEST_PROMPT_SHARE)

    def _favoured(self, prompts: Sequence[Request], reaction: float) -> Request | None:
        return _oldest(prompts) if self._owed_to_oldest > _LARGEST_DEBT * reaction else None


def _oldest(prompts: Sequence[Request]) -> Request:
    return min(prompts, key=lambda request: request.seniority)
