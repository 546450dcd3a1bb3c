"""What a prompt waits for before its rows may be sent: its grammar, and its inputs from the disk."""

from collections.abc import Iterable, Iterator

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import READ_AHEAD_CHUNKS, Need, Prepare


class Waits:
    def __init__(self, chunk_rows: int, reads_inputs: bool, tickets: Iterator[int]) -> None:
        self._chunk_rows, self._reads_inputs, self._tickets = chunk_rows, reads_inputs, tickets

    def open(self, request: Request) -> Iterator[Prepare]:
        request.readiness.awaited.clear()
        if self._reads_inputs:
            request.readiness.read_until = 0
        if request.generation.sampling.grammar:
            yield self._order(request, "grammar")

    def read_ahead(self, prompts: Iterable[Request]) -> Iterator[Prepare]:
        """Each prompt has one read at a time, of a chunk at most."""
        for request in prompts:
            start = max(request.readiness.read_until, request.planned)
            end = min(start + self._chunk_rows, request.prefill_end)
            is_near = end <= request.planned + READ_AHEAD_CHUNKS * self._chunk_rows
            if "inputs" not in request.readiness.awaited and start < end and is_near:
                yield self._order(request, "inputs", start, end)

    def _order(self, request: Request, need: Need, start: int = 0, end: int = 0) -> Prepare:
        request.readiness.awaited[need] = Prepare(next(self._tickets), request.slot, need, start, end)
        return request.readiness.awaited[need]

    def note_ready(self, ticket: int, running: Iterable[Request]) -> None:
        for request in running:
            for order in [order for order in request.readiness.awaited.values() if order.ticket == ticket]:
                del request.readiness.awaited[order.need]
                request.readiness.read_until = order.end or request.readiness.read_until
