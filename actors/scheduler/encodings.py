"""Cutting the encoding of images into slices.

A tile is encoded just before the first chunk that reads it, so a cached prefix costs no encoding. The workers
have room for one tile under way. Its slices may have any other tasks between them.
"""

from bisect import bisect_right
from dataclasses import dataclass

from tf_actor.actors.scheduler.chunks import Chunk
from tf_actor.actors.scheduler.cost import Costs, encoding_work
from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.families.spec import Vision
from tf_actor.protocol.messages.to_worker import HELD_TILES, Encoding, Rows


@dataclass(eq=False)
class TileJob:
    request: Request
    run: int
    index: int
    next_step: int = 0

    @property
    def is_wanted(self) -> bool:
        """Not after a cancel, an eviction or a crash, nor once the cache has what it would give."""
        request = self.request
        return request.state == "prefill" and (request.run, request.next_tile) == (self.run, self.index)

    @property
    def rows(self) -> Rows:
        tile = self.request.generation.tiles[self.index]
        return Rows(self.request.slot, tile.position, tile.length, sample=False)


class Encodings:
    def __init__(self, vision: Vision, costs: Costs) -> None:
        assert costs.encodings
        self.vision, self.cost = vision, costs.encodings
        self._under_way: TileJob | None = None

    def seconds(self, first_step: int, end_step: int) -> float:
        return self.cost.seconds(encoding_work(self.vision, first_step, end_step))

    def remaining_seconds(self, request: Request) -> float:
        tiles = len(request.generation.tiles) - request.next_tile
        return tiles * self.seconds(0, self.vision.steps) if tiles else 0.0

    def needed_before(self, chunk: Chunk) -> TileJob | None:
        """If the chunk lacks a tile: that one, or another that must first be out of the way."""
        for request, rows in chunk.members.items():
            if rows.start + rows.count > request.encoded_until:
                if self._under_way and self._under_way.is_wanted:
                    return self._under_way
                return TileJob(request, request.run, request.next_tile)
        return None

    def slice_end(self, job: TileJob, seconds: float) -> int:
        """The step before which a slice of about `seconds` stops. It takes at least one."""
        ends = range(job.next_step + 1, self.vision.steps + 1)
        return job.next_step + max(
            1, bisect_right(ends, seconds, key=lambda end: self.seconds(job.next_step, end))
        )

    def advance(self, job: TileJob, end_step: int) -> Encoding:
        pixels = b"" if job.next_step else job.request.generation.tiles[job.index].pixels
        encoding = Encoding(job.index % HELD_TILES, job.next_step, end_step, pixels)
        job.next_step, self._under_way = end_step, job
        if end_step == self.vision.steps:
            job.request.encoded, self._under_way = job.index + 1, None
        return encoding
