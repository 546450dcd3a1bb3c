"""A prompt's prefill, from its admission to its first token."""

from tf_actor.actors.scheduler.chunks import Chunk, Chunks
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.queue import Cut, Job
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import Slice


class Prefill(Job):
    chunk: Chunk
    """It works on this next. That may be the chunk of another prompt that this one is waiting for."""

    def __init__(self, request: Request, chunks: Chunks, memory: Memory) -> None:
        self.request, self._run, self._chunks, self._memory = request, request.run, chunks, memory

    @property
    def is_done(self) -> bool:
        return self.request.state != "prefill" or self.request.run != self._run

    def cut(self, seconds: float) -> Cut:
        chunk = self.chunk
        end = self._chunks.slice_end(chunk, seconds)
        return Cut(end, self._chunks.span_seconds(chunk.members.values(), chunk.next_layer, end))

    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask:
        members, first = self.chunk.members, self.chunk.next_layer
        machine, cost = self._chunks.machine, self._chunks.cost
        for request, rows in members.items():
            self._memory.grow(request, rows.start + rows.count)
        pages = [run for request in members for run in self._memory.unmapped(request)]
        self._chunks.advance(self.chunk, cut.end)
        for request, rows in members.items() if cut.end == machine.layers else ():
            request.plan(rows)
            self._memory.publish(request)
        work = machine.slice_work(members.values(), first, cut.end)
        task = Slice(
            task_id, first, cut.end, list(members.values()), pages, expected_seconds=cost.seconds(work)
        )
        return SentTask(task, [(request, request.run) for request in members], work, cost)
