"""Finding the request that keeps killing the workers.

Every request that the workers may have been working on at a crash gets a strike, and is cleared once it
has passed that position. Of those with two strikes only one runs at a time, so a third names the culprit.
"""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from tf_actor.actors.scheduler.pipeline import Pipeline
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.generation import Generation, Sampling
from tf_actor.protocol.pages import KEY_BYTES, PAGE_TOKENS, TOKEN_BYTES

_QUARANTINE_STRIKES = 2
_CONVICTING_STRIKES = 3
_REMEMBERED = 64

VERDICT = f"This request crashed the workers {_CONVICTING_STRIKES} times, so it is not run again."


def _is_quarantined(request: Request) -> bool:
    return request.suspicion.strikes >= _QUARANTINE_STRIKES


def may_run_beside(request: Request, running: Iterable[Request]) -> bool:
    return not _is_quarantined(request) or not any(map(_is_quarantined, running))


def note_opening(request: Request, pipeline: Pipeline) -> None:
    request.suspicion.first_task = pipeline.next_id


def note_progress(request: Request, position: int) -> None:
    if position >= request.suspicion.until:
        request.suspicion.strikes = request.suspicion.until = 0


class Blame:
    def __init__(self) -> None:
        self._convicted: deque[tuple[bytes, Sampling]] = deque(maxlen=_REMEMBERED)
        self._workers_can_work = True

    def note_success(self) -> None:
        self._workers_can_work = True

    def judge(self, running: Iterable[Request], pipeline: Pipeline) -> tuple[list[Request], bool]:
        """Return the requests to fail after a crash, and whether they explain it.

        They do not if nothing has succeeded since the last conviction: then any request may be killing them.
        """
        suspects = _suspects(running, pipeline)
        # One that was cancelled or evicted may have left a task in flight, beside the next to be tried alone.
        overlap = sum(map(_is_quarantined, suspects)) > 1
        suspects = {
            request: position
            for request, position in suspects.items()
            if request.state != "ended" and not (overlap and _is_quarantined(request))
        }
        for request, position in suspects.items():
            request.suspicion.strikes += 1
            request.suspicion.until = max(request.suspicion.until, position)
        culprits = [request for request in suspects if request.suspicion.strikes >= _CONVICTING_STRIKES]
        if not culprits:
            return [], False
        self._convicted += (_likeness(request.generation) for request in culprits)
        explained, self._workers_can_work = self._workers_can_work, False
        return culprits, explained

    def is_convicted(self, generation: Generation) -> bool:
        """Clients retry by themselves, and each retry would cost everyone three more restarts."""
        return bool(self._convicted) and _likeness(generation) in self._convicted


def _suspects(running: Iterable[Request], pipeline: Pipeline) -> dict[Request, int]:
    """Return the requests that the workers may have been opening or computing, each with how far it had got."""
    suspects = {request: 1 for request in running if request.suspicion.first_task > pipeline.last_answered}
    for sent in pipeline.sent:
        for (request, _), rows in zip(sent.runs, sent.task.groups, strict=True):
            suspects[request] = rows.start + rows.count
    return suspects


def _likeness(generation: Generation) -> tuple[bytes, Sampling]:
    prompt = generation.page_keys[-KEY_BYTES:] + generation.tokens[-PAGE_TOKENS * TOKEN_BYTES :]
    prompt += b"".join(tile.digest for tile in generation.tiles[-PAGE_TOKENS:])
    return prompt, replace(generation.sampling, seed=0)
