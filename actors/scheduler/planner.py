"""Choosing the next task from a priority queue of prefill chunks, image encodings and the decode round.

Ranks move with every task sent, so the queue is built afresh each time it is consulted, which is after
every slice. A round that is only queued is therefore free to be displaced, or to lose rows.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.chunks import Chunk, ChunkLimits, Chunks
from tf_actor.actors.scheduler.encodings import Encodings, TileJob
from tf_actor.actors.scheduler.policies import Policy, Rank, Streams
from tf_actor.actors.scheduler.request import Request

_FIRST: Rank = (-math.inf,)
_LAST: Rank = (math.inf,)


@dataclass(frozen=True)
class Round:
    seconds: float


@dataclass(frozen=True)
class Slice:
    chunk: Chunk
    end_layer: int
    seconds: float


@dataclass(frozen=True)
class TileSlice:
    job: TileJob
    end_step: int
    seconds: float


Forecast = Callable[[Sequence[Request]], Streams | None]
"""The live streams, if there are any, as they will be once some prompts have joined them."""


class TaskQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Request | Round]] = []

    def push(self, rank: Rank, entry: Request | Round) -> None:
        heapq.heappush(self._heap, (rank, len(self._heap), entry))

    def push_round(self, streams: Streams, *, due: bool) -> None:
        self.push(_FIRST if due else _LAST, Round(streams.round_seconds))

    def first(self) -> Request | Round | None:
        return self._heap[0][2] if self._heap else None

    def prompts(self) -> list[Request]:
        return [entry for _, _, entry in sorted(self._heap) if isinstance(entry, Request)]


class Planner:
    def __init__(
        self,
        policy: Policy,
        chunks: Chunks,
        discard: Callable[[Request], None],
        encodings: Encodings | None = None,
    ) -> None:
        self._encodings = encodings
        self._policy, self._chunks, self._discard = policy, chunks, discard

    def next_task(self, prompts: Sequence[Request], forecast: Forecast) -> Round | Slice | TileSlice | None:
        policy, chunks, streams = self._policy, self._chunks, forecast(())
        if not prompts:
            return Round(streams.round_seconds) if streams else None
        queue = TaskQueue()
        for rank, request in zip(policy.rank(prompts, self._remaining_seconds), prompts, strict=True):
            queue.push(rank, request)
        chunk = self._best_chunk(queue.prompts(), policy.chunk_limits(streams))
        if self._encodings and (job := self._encodings.needed_before(chunk)):
            return self._encode(self._encodings, job, queue, streams)
        groups = chunk.members.values()
        ending = [request for request, rows in chunk.members.items() if rows.sample]
        later = forecast(ending) if ending else streams
        if streams and later:
            queue.push_round(streams, due=policy.round_is_due(later, chunks.seconds(groups)))
        if isinstance(first := queue.first(), Round):
            return first
        end_layer = chunks.slice_end(chunk, policy.slice_seconds(later))
        return Slice(chunk, end_layer, chunks.span_seconds(groups, chunk.next_layer, end_layer))

    def _encode(
        self, encodings: Encodings, job: TileJob, queue: TaskQueue, streams: Streams | None
    ) -> Round | TileSlice:
        if streams:
            step_seconds = encodings.seconds(job.next_step, job.next_step + 1)
            queue.push_round(streams, due=self._policy.round_is_due(streams, step_seconds))
        if isinstance(first := queue.first(), Round):
            return first
        end_step = encodings.slice_end(job, self._policy.slice_seconds(streams))
        return TileSlice(job, end_step, encodings.seconds(job.next_step, end_step))

    def _remaining_seconds(self, request: Request) -> float:
        encoding = self._encodings.remaining_seconds(request) if self._encodings else 0.0
        return encoding + self._chunks.remaining_seconds(request)

    def _best_chunk(self, ranked: Sequence[Request], limits: ChunkLimits) -> Chunk:
        chunks = self._chunks
        # With no room to park a new chunk for the first, one that is under way goes on.
        for request in (ranked[0], *(other for other in ranked if other in chunks.parked)):
            first = chunks.leader_of(request, ranked)
            if first in chunks.parked and chunks.has_outgrown(chunks.parked[first], limits):
                for member in list(chunks.parked[first].members):
                    self._discard(member)
            others = (other for other in ranked if other is not first)
            if chunk := chunks.parked.get(first) or chunks.propose(first, others, limits):
                return chunk
        raise AssertionError("with nothing parked, any chunk has room")
