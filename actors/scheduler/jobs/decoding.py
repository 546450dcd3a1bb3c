"""The decode round, which gives every live stream its next token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_actor.actors.scheduler.admission import Admission
from tf_actor.actors.scheduler.cost import CostModel
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.scheduler.memory.memory import Memory
from tf_actor.actors.scheduler.pipeline import Pipeline, SentTask
from tf_actor.actors.scheduler.policies import Policy, Streams
from tf_actor.actors.scheduler.queue import Cut, Job
from tf_actor.actors.scheduler.request import Request
from tf_actor.actors.scheduler.speculation import Drafts, Speculation
from tf_actor.protocol.messages.to_worker import Round, Rows
from tf_actor.protocol.pages import PAGE_TOKENS


@dataclass(eq=False)
class Decoding(Job):
    machine: Machine
    cost: CostModel
    policy: Policy
    memory: Memory
    admission: Admission
    pipeline: Pipeline
    speculation: Speculation
    evict: Callable[[Request], None]

    def _live(self) -> list[Request]:
        return [request for request in self.admission.running if request.wants_round]

    def _seconds(self, members: Sequence[Request]) -> float:
        rows = (Rows.of_round(each.slot, max(each.planned, each.prefill_end)) for each in members)
        return self.cost.seconds(self.machine.round_work(rows))

    def forecast(self, now: float, joining: Sequence[Request] = ()) -> Streams | None:
        """Describe the live streams, if there are any, as they will be once some prompts have joined them."""
        if not (live := self._live()):
            return None
        since = min(self.pipeline.last_draws[request].ends_at for request in live)
        return Streams(self._seconds([*live, *joining]), waited=self.pipeline.free_at(now) - since)

    def cut(self, seconds: float) -> Cut | None:
        """A round is never cut short. It cannot start before the last one's drafts have been checked."""
        return None if self.pipeline.has_drafts else Cut(self.machine.layers, self._seconds(self._live()))

    def advance(self, cut: Cut, task_id: int, now: float) -> SentTask | None:
        for stream in sorted(self._live(), key=lambda request: request.seniority):
            if stream.state == "decode" and stream.planned == self.memory.held_pages(stream) * PAGE_TOKENS:
                self._add_page(stream)
        if not (live := self._live()):
            return None
        drafts = self._choose_drafts(live, now)
        for stream, draft in drafts.items():
            self.memory.grow(stream, stream.planned + 1 + len(draft))
        groups = [Rows.of_round(each.slot, each.planned, drafts.get(each, ())) for each in live]
        pages = [run for stream in live for run in self.memory.unmapped(stream)]
        for stream, rows in zip(live, groups, strict=True):
            stream.plan(rows)
            self.memory.publish(stream)
        work = self.machine.round_work(groups)
        task = Round(task_id, groups, pages, expected_seconds=self.cost.seconds(work))
        return SentTask(task, [(stream, stream.run) for stream in live], work, self.cost)

    def _choose_drafts(self, live: Sequence[Request], now: float) -> Drafts:
        if not self.speculation.drafters or (streams := self.forecast(now)) is None:
            return {}
        seconds = min(self.policy.drafted_round_seconds(streams), self.pipeline.room(self.policy.bound, now))
        return self.speculation.choose(live, seconds, self.admission.spare_pages())

    def _add_page(self, stream: Request) -> None:
        while stream.state == "decode" and self.admission.spare_pages() < 1:
            if self.memory.is_releasing:
                self.memory.settle()
            else:
                self.evict(self.admission.next_victim())
        if stream.state == "decode":
            self.memory.grow(stream, stream.planned + 1)
