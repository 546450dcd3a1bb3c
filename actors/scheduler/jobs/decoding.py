"""The decode round, which gives every live stream its next token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.admission import Admission
from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.cost import Amounts, CostModel
from tf_actor.actors.scheduler.drafts.learned import Drafts
from tf_actor.actors.scheduler.drafts.speculation import Limits, Speculation
from tf_actor.actors.scheduler.jobs.prefill import move_on, take_pages
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.pipeline import Pipeline, SentTask
from tf_actor.actors.scheduler.policies import Policy, Streams
from tf_actor.actors.scheduler.queue import Cut, Job
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.riding import Ride
from tf_actor.protocol.messages.to_worker import PageRun, Reading, Round, Rows, Slice
from tf_actor.protocol.pages import PAGE_TOKENS


@dataclass(eq=False)
class Decoding(Job):
    chunks: Chunks
    cost: CostModel
    policy: Policy
    memory: Memory
    admission: Admission
    pipeline: Pipeline
    speculation: Speculation
    evict: Callable[[Request], None]
    ride: Ride | None = None
    """The next round goes along with this part of a chunk."""
    has_prompts: bool = False
    """While prompts wait, the learned drafter rests, so that they pay nothing for it."""

    def _live(self) -> list[Request]:
        return [request for request in self.admission.running if request.wants_round]

    def _describe(self, members: Sequence[Request], waited: float = 0.0) -> Streams:
        amounts = Amounts.of_round([max(each.planned, each.prefill_end) for each in members])
        return Streams(
            amounts, self.cost.seconds(self.chunks.machine.slice_work((), range(0), amounts)), waited
        )

    def forecast(self, now: float, joining: Sequence[Request] = ()) -> Streams | None:
        """Describe the live streams, if there are any, as they will be once some prompts have joined them."""
        if not (live := self._live()):
            return None
        since = min(self.pipeline.last_draws[request].ends_at for request in live)
        return self._describe([*live, *joining], waited=self.pipeline.free_at(now) - since)

    def cut(self, seconds: float) -> Cut | None:
        """A round is never cut short. It cannot start before the last one's drafts have been checked."""
        awaits_device = self.speculation.wants_learned and self.pipeline.sent and not self.has_prompts
        if self.pipeline.has_drafts or awaits_device:
            return None
        taken = self.ride.seconds if self.ride else self._describe(self._live()).round_seconds
        return Cut(len(self.chunks.machine.steps), taken)

    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask | None:
        running = len(self.admission.running)
        for stream in sorted(self._live(), key=lambda request: request.seniority):
            if stream.state == "decode" and stream.planned == self.memory.held_pages(stream) * PAGE_TOKENS:
                self._add_page(stream)
        if not (live := self._live()):
            return None
        if (
            self.ride and len(self.admission.running) == running
        ):  # An eviction may have taken the chunk's prompt.
            return self._ride_along(self.ride, live, task_id)
        drafts, readings = self._choose_drafts(live, now)
        groups, pages = self._plan_rows(live, drafts)
        work, learned = self.chunks.machine.round_work(groups), self.speculation.learned
        seconds = self.cost.seconds(work) + (learned.seconds(readings) if learned and readings else 0.0)
        task = Round(task_id, groups, pages, readings, expected_seconds=seconds)
        return SentTask(task, [(stream, stream.run) for stream in live], work, self.cost)

    def _plan_rows(self, live: Sequence[Request], drafts: Drafts) -> tuple[list[Rows], list[PageRun]]:
        for stream, draft in drafts.items():
            self.memory.grow(stream, stream.planned + 1 + len(draft))
        groups = [Rows.of_round(each.slot, each.planned, drafts.get(each, ())) for each in live]
        pages = [run for each in zip(live, groups, strict=True) for run in self.memory.prepare(*each)]
        for stream, rows in zip(live, groups, strict=True):
            stream.plan(rows)
            self.memory.publish(stream)
        return groups, pages

    def _ride_along(self, ride: Ride, live: Sequence[Request], task_id: int) -> SentTask:
        """The chunk fills the time that drafts could have had."""
        chunk, cost = ride.chunk, ride.cost
        groups, steps = list(chunk.members.values()), range(chunk.next_step, ride.end_step)
        chunk_pages = take_pages(chunk, self.memory)
        riders, pages = self._plan_rows(live, {})
        move_on(chunk, ride.end_step, self.chunks, self.memory)
        work = self.chunks.machine.slice_work(groups, steps, Amounts.of(riders))
        task = Slice.over(
            task_id,
            steps,
            riders + groups,
            new_pages=pages + chunk_pages,
            riders=len(riders),
            expected_seconds=cost.seconds(work),
        )
        return SentTask(task, [(each, each.run) for each in (*live, *chunk.members)], work, cost)

    def _choose_drafts(self, live: Sequence[Request], now: float) -> tuple[Drafts, list[Reading]]:
        if (streams := self.forecast(now)) is None:
            return {}, []
        policy, pipeline = self.policy, self.pipeline
        seconds = min(policy.drafted_round_seconds(streams), pipeline.room(policy.longest_in_flight, now))
        learned_seconds = 0.0 if self.has_prompts else policy.learned_round_seconds(streams)
        limits = Limits(seconds, learned_seconds, self.admission.spare_pages(), is_idle=not pipeline.sent)
        return self.speculation.choose(live, limits)

    def _add_page(self, stream: Request) -> None:
        while stream.state == "decode" and self.admission.spare_pages() < 1:
            if self.memory.is_releasing:
                self.memory.settle()
            else:
                self.evict(self.admission.next_victim())
        if stream.state == "decode":
            self.memory.grow(stream, stream.planned + 1)
