"""Ranking the jobs in the priority queue.

Prompts are due now, in the policy's order. The decode round is due at the last moment that keeps its streams
within the bound, so it comes first as soon as one more step of a prompt would pass that moment.
"""

import math
from collections.abc import Callable, Sequence

from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.jobs.decoding import Decoding
from tf_actor.actors.scheduler.jobs.encoding import ImageEncoding
from tf_actor.actors.scheduler.jobs.prefill import Prefill
from tf_actor.actors.scheduler.policies import Policy, Streams
from tf_actor.actors.scheduler.queue import BLOCKED, Job, JobQueue, Rank
from tf_actor.actors.scheduler.request import Request

_NOW: Rank = (0.0,)


class Planner:
    def __init__(
        self,
        policy: Policy,
        chunks: Chunks,
        decoding: Decoding,
        encoding: ImageEncoding | None,
        discard: Callable[[Request], None],
    ) -> None:
        self._policy, self._chunks, self._discard = policy, chunks, discard
        self._decoding, self._encoding = decoding, encoding
        self.queue = JobQueue()
        for job in filter(None, (decoding, encoding)):
            self.queue.push(job)

    def rank(self, prompts: Sequence[Request], now: float) -> Streams | None:
        """Revise every rank, given the prompts that could run. Return the streams as the next round will find them."""
        streams = self._decoding.forecast(now)
        ranked = self._rank_prompts(prompts)
        if not ranked:
            self.queue.rerank({self._decoding: _NOW if streams else BLOCKED})
            return streams
        limits = self._policy.chunk_limits(streams)
        ranked[0].chunk = chunk = self._chunks.best([job.request for job in ranked], limits, self._discard)
        ranks: dict[Job, Rank] = {}
        if self._encoding and self._encoding.take_up(chunk):
            ranks[self._encoding], step_seconds = _NOW, self._encoding.cut(0).seconds
        else:
            step_seconds = self._chunks.seconds(chunk.members.values())
            if ending := [request for request, rows in chunk.members.items() if rows.sample]:
                streams = self._decoding.forecast(now, ending)
        if streams:
            ranks[self._decoding] = self._policy.round_due_in(streams) - step_seconds, math.inf
        self.queue.rerank(ranks)
        return streams

    def _rank_prompts(self, prompts: Sequence[Request]) -> list[Prefill]:
        """Return their jobs, best first. Every other job is blocked for now."""
        ranks = dict.fromkeys(self.queue, BLOCKED)
        jobs = {job.request: job for job in ranks if isinstance(job, Prefill) and not job.is_done}
        orders = self._policy.rank(prompts, self._remaining_seconds) if prompts else []
        ranks |= {jobs[request]: (*_NOW, *order) for request, order in zip(prompts, orders, strict=True)}
        self.queue.rerank(ranks)
        return [job for job in self.queue.in_order()[: len(prompts)] if isinstance(job, Prefill)]

    def _remaining_seconds(self, request: Request) -> float:
        encoding = self._encoding.remaining_seconds(request) if self._encoding else 0.0
        return encoding + self._chunks.remaining_seconds(request)
