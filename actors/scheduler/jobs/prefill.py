"""A prompt's prefill, from its admission to its first token."""

from tf_actor.actors.scheduler.chunks import Chunk, Chunks
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.queue import Cut, Job
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_worker import PageRun, Slice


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
        return Cut(end, self._chunks.seconds(chunk.members.values(), range(chunk.next_step, end)))

    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask:
        chunk, cost = self.chunk, self._chunks.cost
        groups, steps = list(chunk.members.values()), range(chunk.next_step, cut.end)
        pages = take_pages(chunk, self._memory)
        move_on(chunk, cut.end, self._chunks, self._memory)
        work = self._chunks.machine.slice_work(groups, steps)
        task = Slice.over(task_id, steps, groups, new_pages=pages, expected_seconds=cost.seconds(work))
        return SentTask(task, [(request, request.run) for request in chunk.members], work, cost)


def take_pages(chunk: Chunk, memory: Memory) -> list[PageRun]:
    """Return the table entries that the workers lack for its rows."""
    for request, rows in chunk.members.items():
        memory.grow(request, rows.start + rows.count)
    return [run for request, rows in chunk.members.items() for run in memory.prepare(request, rows)]


def move_on(chunk: Chunk, end_step: int, chunks: Chunks, memory: Memory) -> None:
    """This may free pages that the task reads, so everything else in the task must have its pages already."""
    chunks.advance(chunk, end_step)
    for request, rows in chunk.members.items() if end_step == len(chunks.machine.steps) else ():
        request.plan(rows)
        memory.publish(request)
