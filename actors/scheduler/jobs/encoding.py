"""The image encoder's work.

A tile is encoded just before the first chunk that reads it, so a cached prefix costs no encoding. The workers
have room for one tile under way. Its tasks may have any others between them.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from tf_actor.actors.scheduler.chunks import Chunk
from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.queue import Cut, Job
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_worker import Encode


@dataclass
class _Progress:
    request: Request
    run: int
    index: int
    next_step: int = 0

    @property
    def tile(self) -> Tile:
        return self.request.generation.tiles[self.index]

    @property
    def is_under_way(self) -> bool:
        """A cancel, an eviction or a crash ends it, and so does a cache hit that covers the tile."""
        request = self.request
        is_wanted = request.state == "prefill" and (request.run, request.next_tile) == (self.run, self.index)
        return is_wanted and self.next_step > 0


class ImageEncoding(Job):
    def __init__(self, vision: Vision, cost: CostModel) -> None:
        self._vision, self._cost = vision, cost
        self._current: _Progress | None = None

    def _seconds(self, tokens: int, first_step: int, end_step: int) -> float:
        return self._cost.seconds(self._vision.work(tokens, first_step, end_step))

    def remaining_seconds(self, request: Request) -> float:
        sizes = Counter(tile.length for tile in request.generation.tiles[request.next_tile :])
        return sum(
            count * self._seconds(size, 0, self._vision.steps_for(size)) for size, count in sizes.items()
        )

    def take_up(self, chunk: Chunk) -> bool:
        """If the chunk lacks a tile, turn to that one, unless another must first be finished."""
        for request, rows in chunk.members.items():
            if rows.start + rows.count > request.encoded_until:
                if not (self._current and self._current.is_under_way):
                    self._current = _Progress(request, request.run, request.next_tile)
                return True
        return False

    def withdraw(self, request: Request) -> None:
        """A request that has ended must not be kept for its half-done tile, since it holds all its pixels."""
        if self._current and self._current.request is request:
            self._current = None

    def cut(self, seconds: float) -> Cut:
        assert self._current
        tokens, first = self._current.tile.length, self._current.next_step
        ends = range(first + 1, self._vision.steps_for(tokens) + 1)
        end = first + max(1, bisect_right(ends, seconds, key=lambda end: self._seconds(tokens, first, end)))
        return Cut(end, self._seconds(tokens, first, end))

    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask:
        current = self._current
        assert current
        request, tile, first, current.next_step = current.request, current.tile, current.next_step, cut.end
        if cut.end == self._vision.steps_for(tile.length):
            request.note_encoded(current.index)
            self._current = None
        steps = range(first, cut.end)
        task = Encode.of(task_id, request.slot, tile, self._vision, steps, expected_seconds=cut.seconds)
        return SentTask(
            task, [(request, current.run)], self._vision.work(tile.length, first, cut.end), self._cost
        )
