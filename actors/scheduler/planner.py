"""Ranking the jobs in the priority queue.

Prompts are due now, in the policy's order. The decode round is due at the last moment that keeps its streams
within the bound, so it comes first as soon as one more step of a prompt would pass that moment. If it is to ride
with the first prompt's chunk, it is due that much sooner.
"""

import math
from collections.abc import Callable, Sequence

from tf_actor.actors.scheduler.chunks import Chunk, Chunks, fit_for_parking
from tf_actor.actors.scheduler.jobs.decoding import Decoding
from tf_actor.actors.scheduler.jobs.encoding import ImageEncoding
from tf_actor.actors.scheduler.jobs.prefill import Prefill
from tf_actor.actors.scheduler.pipeline import SentTask
from tf_actor.actors.scheduler.policies import Policy, Streams, drafting_allowance
from tf_actor.actors.scheduler.queue import BLOCKED, Job, JobQueue, Rank
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.riding import Riding
from tf_actor.protocol.messages.to_coordinator import TaskDone
from tf_actor.protocol.messages.to_worker import Round, Slice, streams_in

_NOW: Rank = (0.0,)
_OVERDUE: Rank = (-math.inf,)


class Planner:
    def __init__(
        self,
        policy: Policy,
        chunks: Chunks,
        riding: Riding,
        decoding: Decoding,
        encoding: ImageEncoding | None,
        discard: Callable[[Request], None],
    ) -> None:
        self._policy, self._chunks, self._riding, self._discard = policy, chunks, riding, discard
        self._decoding, self._encoding, self._memory = decoding, encoding, decoding.memory
        self.queue = JobQueue()
        for job in filter(None, (decoding, encoding)):
            self.queue.push(job)
        self._streams: Streams | None = None
        self._widest_bound = 0.0
        """No slice since the last round was cut for a wider bound."""

    def rank(self, prompts: Sequence[Request], now: float) -> float:
        """Revise every rank, given the prompts that could run. Return how long a prompt's next task may take."""
        self._streams = streams = self._decoding.forecast(now)
        self._decoding.ride, self._decoding.has_prompts = None, bool(prompts)
        if not (ranked := self._rank_prompts(prompts)):
            is_drafting = self._decoding.speculation.wants_learned
            self._policy.fit_bound(streams, step=drafting_allowance(streams) if is_drafting else 0.0)
            self.queue.rerank({self._decoding: _NOW if streams else BLOCKED})
            return 0.0
        limits = self._policy.chunk_limits(streams)
        chunk = self._chunks.best([job.request for job in ranked], limits, self._memory, self._discard)
        if self._encoding and self._encoding.take_up(chunk):
            return self._rank_encoding(self._encoding, streams)
        ranked[0].chunk = chunk
        if streams is None:
            ranked[0].chunk = fit_for_parking(chunk, self._memory)
            self._policy.fit_bound(None)
            return self._policy.slice_seconds(None)
        return self._rank_round(ranked[0], streams, now)

    def _rank_encoding(self, encoding: ImageEncoding, streams: Streams | None) -> float:
        step, ranks = encoding.cut(0).seconds, dict[Job, Rank]({encoding: _NOW})
        self._policy.fit_bound(streams, streams.round_seconds if streams else 0.0, step)
        if streams:
            ranks[self._decoding] = self._policy.round_due_in(streams) - step, math.inf
        self.queue.rerank(ranks)
        return self._policy.slice_seconds(streams)

    def _rank_round(self, prefill: Prefill, streams: Streams, now: float) -> float:
        """Place the round before or after the first prompt, and choose whether it rides."""
        self._policy.fit_bound(streams)
        chunk = self._riding.recut(prefill.chunk, streams)
        self._decoding.ride = self._riding.whole_ride(chunk, streams) if chunk else None
        if chunk is None or self._decoding.ride:
            self.queue.rerank({self._decoding: _OVERDUE})
            return 0.0
        chunk = fit_for_parking(chunk, self._memory)
        groups, step = chunk.members.values(), self._chunks.next_step_seconds(chunk)
        saving, longest_step = self._riding.saving(groups, streams), self._chunks.longest_step(groups)
        self._policy.fit_bound(streams, streams.round_seconds - saving, longest_step)
        ride = self._riding.best(chunk, streams, longest_step) if saving else None
        prefill.chunk, self._decoding.ride = chunk, ride
        if ride:
            seconds = due_in = self._policy.slice_seconds(
                streams, ride.seconds - streams.round_seconds, longest_step
            )
        else:
            seconds, due_in = self._slice_and_due(chunk, streams, longest_step, now)
        self.queue.rerank({self._decoding: (due_in - step, math.inf)})
        return seconds

    def _slice_and_due(self, chunk: Chunk, streams: Streams, step: float, now: float) -> tuple[float, float]:
        """A slice that ends a prompt adds a stream to the next round, so it must leave time for the longer round."""
        policy = self._policy
        seconds, due_in = policy.slice_seconds(streams, 0.0, step), policy.round_due_in(streams)
        joining = [
            each
            for each, rows in chunk.members.items()
            if rows.sample and each.final_length > each.length + 1
        ]
        if joining and self._chunks.slice_end(chunk, seconds) == len(self._chunks.machine.steps):
            joined = self._decoding.forecast(now, joining) or streams
            return min(seconds, policy.slice_seconds(joined, 0.0, step)), min(
                due_in, policy.round_due_in(joined)
            )
        return seconds, due_in

    def note_sent(self, sent: SentTask, prompts: Sequence[Request]) -> None:
        """Charge the task's time to the streams and to the prompts that it serves."""
        policy, riders, seconds = self._policy, streams_in(sent.task), sent.task.expected_seconds
        sent.bound = self._widest_bound = max(self._widest_bound, policy.bound)
        served = sent.requests[riders:]
        if riders and served and self._streams:  # The streams are charged what their round would take alone.
            policy.note_slice(
                max(0.0, seconds - self._streams.round_seconds), served, prompts, streaming=True
            )
            policy.note_round(self._streams.round_seconds, is_riding=True)
        elif riders:
            policy.note_round(seconds)
        else:
            policy.note_slice(seconds, served, prompts, streaming=self._streams is not None)
        if riders or self._streams is None:
            self._widest_bound = 0.0

    def fills_the_pipeline(self, sent: SentTask) -> bool:
        """Whether the next is likely a ride too long to be queued behind it. Planning it would only delay this one."""
        task = sent.task
        is_ride = isinstance(task, Slice) and task.riders and task.steps == self._chunks.machine.steps
        return bool(is_ride) and task.expected_seconds > self._policy.longest_in_flight / 2

    def note_result(self, sent: SentTask, result: TaskDone) -> None:
        """Learn from how long the task ran, and from how late its answer came."""
        seconds, learned = result.seconds, self._decoding.speculation.learned
        sent.cost.correct(sent.work, seconds - result.drafting_seconds)
        if learned and isinstance(sent.task, Round) and sent.task.readings:
            learned.note_time(sent.task.readings, result.drafting_seconds)
        margin, riders = self._policy.margin, streams_in(sent.task)
        margin.note_task(sent.task.expected_seconds, sent.overrun)
        if self._streams and self._decoding.has_prompts:
            error = seconds - sent.task.expected_seconds
            self._policy.note_error(error, is_round=isinstance(sent.task, Round))
        if isinstance(sent.task, Slice):
            self._riding.note_speed(sent, seconds)
        if riders:
            margin.note_gap(seconds, self._policy.reaction)
        elif isinstance(sent.task, Slice):
            self._riding.note_slice(seconds)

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
