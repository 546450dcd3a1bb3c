"""Having a prompt's Engram rows read from the disk before its chunks are sent.

Workers run tasks in order, so a slice that waited for the disk would hold up every round behind it.
"""

from collections.abc import Iterable, Iterator

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import READ_AHEAD_CHUNKS, ReadAhead


class Reads:
    def __init__(self, chunk_rows: int, tickets: Iterator[int]) -> None:
        self._chunk_rows, self._tickets = chunk_rows, tickets

    def open(self, request: Request) -> None:
        request.read_until, request.awaited_read = 0, None

    def order(self, prompts: Iterable[Request]) -> Iterator[ReadAhead]:
        """One at a time for each prompt, of a chunk at most."""
        for request in prompts:
            start = max(request.read_until, request.planned)
            end = min(start + self._chunk_rows, request.prefill_end)
            is_near = end <= request.planned + READ_AHEAD_CHUNKS * self._chunk_rows
            if request.awaited_read is None and start < end and is_near:
                request.awaited_read = ReadAhead(request.slot, start, end, next(self._tickets))
                yield request.awaited_read

    def note(self, ticket: int, running: Iterable[Request]) -> None:
        for request in running:
            if request.awaited_read and request.awaited_read.ticket == ticket:
                request.read_until, request.awaited_read = request.awaited_read.end, None
