"""The scheduler: (event, time) in, commands out.

A request waits, takes a slot and reserves its prompt's pages, passes the layers in chunks, and then joins
every decode round until it ends. State changes when a task is *sent*: workers obey in order and keep each
request's last token, so the next task can be planned before this one's result is known. Results only
deliver tokens and correct the clock, and take back the rows of drafts that were wrong.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tf_actor.actors.scheduler.admission import Admission
from tf_actor.actors.scheduler.blame import VERDICT, Blame, note_progress
from tf_actor.actors.scheduler.calibration import Machine
from tf_actor.actors.scheduler.chunks import Chunks
from tf_actor.actors.scheduler.cost import CostModel, Costs, encoding_work, work_of
from tf_actor.actors.scheduler.drafting import NgramDrafter
from tf_actor.actors.scheduler.encodings import Encodings
from tf_actor.actors.scheduler.memory import Memory
from tf_actor.actors.scheduler.pipeline import Pipeline, SentTask
from tf_actor.actors.scheduler.planner import Planner, Round, Slice, TileSlice
from tf_actor.actors.scheduler.policies import Deadline, Streams, make_policy
from tf_actor.actors.scheduler.reads import Reads
from tf_actor.actors.scheduler.request import Caller, Request
from tf_actor.actors.scheduler.speculation import Drafts, can_speculate, choose_drafts
from tf_actor.protocol.messages.generation import Generation, SampledToken
from tf_actor.protocol.messages.to_admin import MissCause, Stats
from tf_actor.protocol.messages.to_coordinator import (
    Cancel,
    FromGateway,
    GrammarReady,
    Pause,
    Result,
    RowsRead,
    Submit,
    TaskDone,
)
from tf_actor.protocol.messages.to_gateway import (
    Accepted,
    Finished,
    FinishReason,
    GenerationEvent,
    Progress,
    Refused,
    Scores,
    Token,
)
from tf_actor.protocol.messages.to_worker import Discard, Open, Rows, SlotCommand, Task
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

_IN_FLIGHT_SHARE = 0.75  # of the bound: how much work a cancel or a newcomer may find ahead of it


class Crash:
    """The workers are gone, with their tasks, slots and pages."""


@dataclass(frozen=True)
class Recovery:
    """New workers are ready."""

    pages: int | None = None
    """In their cache, which holds at least one context. By default, as many as before."""


Event = FromGateway | Result | Crash | Recovery


@dataclass
class Commands:
    to_workers: list[SlotCommand] = field(default_factory=list)
    to_gateway: list[GenerationEvent] = field(default_factory=list)
    crash_explained: bool = False


class Scheduler:
    def __init__(self, settings: SchedulerSettings, machine: Machine, costs: Costs) -> None:
        self.settings, self.machine, self.costs = settings, machine, costs
        self.policy = make_policy(settings)
        self.memory = Memory(
            machine.pages,
            machine.cache_groups,
            settings.prefix_cache,
            machine.window,
            machine.pool_pages(settings),
        )
        self.requests: dict[str, Request] = {}
        self.missed_gaps: Counter[MissCause] = Counter()
        self._admission = Admission(settings, self.memory)
        self._chunks = Chunks(settings, machine.layers, costs, machine.depth_shares)
        self._encodings = Encodings(machine.vision, costs) if machine.vision else None
        self._planner = Planner(self.policy, self._chunks, self._discard_parked, self._encodings)
        self._pipeline = Pipeline()
        self._callers: dict[str, Caller] = {}
        self._last_draw: dict[Request, SentTask] = {}
        self._blame = Blame()
        self._has_workers = True
        self._arrivals, self._tickets = itertools.count(), itertools.count()
        self._reads = Reads(settings.max_num_batched_tokens, self._tickets) if machine.has_engram else None
        self._evictions, self._busy_seconds = 0, 0.0
        self._drafted = self._accepted = 0
        self._out = Commands()

    def handle(self, event: Event, now: float) -> Commands:
        match event:
            case Submit(generation):
                self._submit(generation, now)
            case Cancel(request_id, is_answered) if request_id in self.requests:
                self._end(self.requests[request_id], "stop" if is_answered else "cancelled")
            case Pause(request_id, paused) if request_id in self.requests:
                self.requests[request_id].paused = paused
                self.requests[request_id].last_token_at = None
            case TaskDone():
                self._apply_result(event, now)
            case GrammarReady(ticket):
                self._note_grammar(ticket)
            case RowsRead(ticket) if self._reads:
                self._reads.note(ticket, self._admission.running)
            case Crash():
                self._survive_crash()
            case Recovery(pages):
                self._recover(pages or self.machine.pages)
        self.memory.settle()
        self._dispatch(now)
        while self.memory.releasing and not self._pipeline.sent:  # no result will come to prompt the rest
            self.memory.settle()
            self._dispatch(now)
        commands, self._out = self._out, Commands()
        return commands

    @property
    def in_flight(self) -> Sequence[SentTask]:
        """The tasks that have been sent and not answered, oldest first."""
        return self._pipeline.sent

    def stats(self) -> Stats:
        return Stats(
            queued=len(self._admission.waiting),
            running=len(self._admission.running),
            pages=self.memory.capacity,
            pages_in_use=self.memory.capacity - self.memory.available,
            pages_cached=len(self.memory.pools[0].idle),
            evictions=self._evictions,
            missed_gaps=dict(self.missed_gaps),
            busy_seconds=self._busy_seconds,
            drafted_tokens=self._drafted,
            accepted_drafts=self._accepted,
        )

    # Arrivals and departures.

    def _submit(self, generation: Generation, now: float) -> None:
        caller = self._callers.get(generation.caller) or Caller()
        request = Request(generation, caller, next(self._arrivals), now)
        if request.final_length > self.machine.context:
            message = f"This model's maximum context length is {self.machine.context} tokens."
            self._out.to_gateway.append(Refused(generation.id, "too_long", message))
        elif self._blame.is_convicted(generation):
            self._out.to_gateway.append(Refused(generation.id, "harmful", VERDICT))
        elif not self._admission.waiting.has_room_for(caller):
            self._out.to_gateway.append(
                Refused(generation.id, "queue_full", "Too many requests are waiting.")
            )
        else:
            self.requests[generation.id], self._callers[generation.caller] = request, caller
            caller.requests += 1
            self._admission.enqueue(request)
            self._out.to_gateway.append(Accepted(generation.id))

    def _admit(self, now: float) -> None:
        for request in self._admission.admit(now):
            rivals = [other.caller for other in self._admission.prefilling() if other is not request]
            if request.caller not in rivals:
                request.caller.service = min((rival.service for rival in rivals), default=0.0)
            generation, ticket = request.generation, next(self._tickets)
            self._out.to_workers.append(
                Open(
                    request.slot,
                    request.packed_tokens(),
                    generation.prompt_length,
                    generation.sampling,
                    ticket,
                )
            )
            request.awaited_grammar = ticket if generation.sampling.grammar else None
            if self.settings.speculate and request.drafter is None and can_speculate(generation.sampling):
                request.drafter = NgramDrafter(request.packed_tokens())
            if self._reads:
                self._reads.open(request)
            request.opened_before = self._pipeline.next_id
            self._report_progress(request)

    def _end(
        self, request: Request, reason: FinishReason, message: str = "", is_bad_request: bool = False
    ) -> None:
        self._discard_parked(request)
        self._last_draw.pop(request, None)
        self._admission.remove(request)
        request.move_to("ended")
        del self.requests[request.generation.id]
        request.caller.requests -= 1
        if request.caller.requests == 0:
            del self._callers[request.generation.caller]
        self._out.to_gateway.append(Finished(request.generation.id, reason, message, is_bad_request))
        if reason in ("stop", "length"):
            self._blame.note_success()

    def _evict(self, request: Request) -> None:
        self._discard_parked(request)
        self._admission.evict(request, "eviction")
        self._evictions += 1

    def _survive_crash(self) -> None:
        """Every running request goes back to the queue, to be replayed from its tokens."""
        running = list(self._admission.running)
        culprits, self._out.crash_explained = self._blame.judge(running, self._pipeline)
        self._has_workers = False
        self._pipeline.sent.clear()
        self._chunks.parked.clear()
        for request in running:
            self._admission.evict(request, "restart")
        self.memory.clear()
        for request in culprits:
            self._end(request, "error", VERDICT)

    def _recover(self, pages: int) -> None:
        if pages != self.machine.pages:
            self.machine = replace(self.machine, pages=pages)
            self.memory.resize(pages, self.machine.pool_pages(self.settings))
        self._has_workers = True

    def _discard_parked(self, request: Request) -> None:
        if self._chunks.withdraw(request):
            self._out.to_workers.append(Discard(request.slot))
            self.memory.rewind(request)

    # Results.

    def _apply_result(self, result: TaskDone, now: float) -> None:
        sent = self._pipeline.finish(result.task, now)
        self._busy_seconds += result.seconds
        self.policy.note_result(sent.estimate, result.seconds)
        self._cost_model_of(sent).correct(sent.work, result.seconds)
        if sent.task.end_layer < self.machine.layers:
            return
        for (request, run), rows, tokens in zip(sent.runs, sent.task.groups, result.tokens, strict=True):
            note_progress(request, rows.start + rows.count)
            if request.run != run or request.state == "ended":
                continue
            if (failure := result.failures.get(rows.slot)) is not None:
                self._end(
                    request, "error", f"The reply cannot follow its format: {failure}", is_bad_request=True
                )
                continue
            if rows.draft:
                self._note_draft(request, rows, accepted=len(tokens) - 1)
            elif not sent.is_round:
                self._note_chunk(request, rows, tokens[: rows.scored])
            self._deliver(request, tokens[rows.scored :], result.seconds, now)

    def _cost_model_of(self, sent: SentTask) -> CostModel:
        if self._encodings and sent.task.encoding:
            return self._encodings.cost
        return self.costs.rounds if sent.is_round else self.costs.slices

    def _note_draft(self, request: Request, rows: Rows, accepted: int) -> None:
        self._drafted += len(rows.draft)
        self._accepted += accepted
        if request.state == "decode":
            request.planned, request.drafted = rows.start + 1 + accepted, 0

    def _note_grammar(self, ticket: int) -> None:
        for request in self._admission.running:
            if request.awaited_grammar == ticket:
                request.awaited_grammar = None

    def _note_chunk(self, request: Request, rows: Rows, scores: tuple[SampledToken, ...]) -> None:
        if new_scores := scores[request.scored - rows.start :]:  # an earlier run may have given some
            request.scored += len(new_scores)
            self._out.to_gateway.append(Scores(request.generation.id, new_scores))
        if request.state != "queued":
            request.prefilled = max(request.prefilled, rows.start + rows.count)
            self._report_progress(request)

    def _report_progress(self, request: Request) -> None:
        if request.length == request.generation.token_count:
            progress = Progress(request.generation.id, request.prefilled, request.length, request.cached)
            self._out.to_gateway.append(progress)

    def _count_gap(self, request: Request, task_seconds: float, now: float) -> None:
        if request.last_token_at is not None and now - request.last_token_at > self.policy.bound:
            self.missed_gaps[request.excuse or self._cause_of_miss(task_seconds)] += 1
        request.last_token_at = None if request.paused else now
        if request.state == "decode":
            request.excuse = None

    def _cause_of_miss(self, round_seconds: float) -> MissCause:
        if not isinstance(self.policy, Deadline):
            return "policy"
        return "decoding" if self.policy.is_overloaded(round_seconds) else "late"

    def _deliver(
        self, request: Request, tokens: Sequence[SampledToken], task_seconds: float, now: float
    ) -> None:
        if tokens:
            self._count_gap(request, task_seconds, now)
        for sampled in tokens:
            request.append(sampled.token)
            if request.state == "decode":
                self.memory.publish(request)
            self._out.to_gateway.append(Token(request.generation.id, sampled))
            is_stop = sampled.token in request.generation.sampling.stop_tokens
            if is_stop or request.length == request.final_length:
                self._end(request, "stop" if is_stop else "length")
                return
            if request.drafter:
                request.drafter.observe(sampled.token, len(self._admission.running) or 1)

    # Tasks.

    def _dispatch(self, now: float) -> None:
        while self._has_workers and not self._pipeline.is_full:
            self._admit(now)
            prompts, live = self._ready_prompts(), self._live()
            task = self._planner.next_task(prompts, partial(self._streams, live, now))
            if task is None or not self._fits_in_flight(task.seconds, now):
                return
            if isinstance(task, Round):
                if self._pipeline.has_drafts:
                    return
                self._send_round(now)
            elif isinstance(task, TileSlice):
                self._send_encoding(task, now)
                self.policy.note_slice(task.seconds, [task.job.request], prompts, streaming=bool(live))
            else:
                served = list(task.chunk.members)
                self.policy.note_slice(self._send_slice(task, now), served, prompts, streaming=bool(live))

    def _ready_prompts(self) -> list[Request]:
        """Move each past what the cache holds, and have the workers read ahead for it."""
        prompts = list(self._admission.prefilling())
        for request in prompts:
            if request not in self._chunks.parked:
                self.memory.adopt(request)
        if self._reads:
            self._out.to_workers += self._reads.order(prompts)
        return [request for request in prompts if request.can_prefill]

    def _fits_in_flight(self, seconds: float, now: float) -> bool:
        return not self._pipeline.sent or seconds <= self._room_in_flight(now)

    def _room_in_flight(self, now: float) -> float:
        return _IN_FLIGHT_SHARE * self.policy.bound - (self._pipeline.free_at(now) - now)

    def _live(self) -> list[Request]:
        return [request for request in self._admission.running if request.wants_round]

    def _streams(self, live: list[Request], now: float, joining: Sequence[Request]) -> Streams | None:
        if not live:
            return None
        rows = [Rows.of_round(each.slot, max(each.planned, each.prefill_end)) for each in (*live, *joining)]
        return Streams(
            round_seconds=self.costs.rounds.seconds(work_of(rows, self.machine.layers, finishing=True)),
            waited=self._pipeline.free_at(now) - min(self._last_draw[request].ends_at for request in live),
        )

    def _send_round(self, now: float) -> None:
        for request in sorted(self._live(), key=lambda request: request.seniority):
            if request.state == "decode" and request.planned == len(request.tables[0]) * PAGE_TOKENS:
                self._add_page(request)
        live = self._live()
        drafts = self._choose_drafts(live, now)
        for request, draft in drafts.items():
            self.memory.grow(request, request.planned + 1 + len(draft))
            request.drafted = len(draft)
        if members := {each: Rows.of_round(each.slot, each.planned, drafts.get(each, ())) for each in live}:
            self.policy.note_round(self._send(members, 0, self.machine.layers, is_round=True, now=now))

    def _choose_drafts(self, live: list[Request], now: float) -> Drafts:
        if not self.settings.draft_rows or (streams := self._streams(live, now, ())) is None:
            return {}
        seconds = min(self.policy.drafted_round_seconds(streams), self._room_in_flight(now))
        limits = self.settings.draft_rows, seconds, self._admission.spare_pages()
        return choose_drafts(live, self.costs.rounds, self.machine.layers, *limits)

    def _add_page(self, stream: Request) -> None:
        while stream.state == "decode" and self._admission.spare_pages() < 1:
            if self.memory.releasing:
                self.memory.settle()
            else:
                self._evict(self._admission.next_victim())
        if stream.state == "decode":
            self.memory.grow(stream, stream.planned + 1)

    def _send_slice(self, piece: Slice, now: float) -> float:
        chunk, first_layer = piece.chunk, piece.chunk.next_layer
        for request, rows in chunk.members.items():
            self.memory.grow(request, rows.start + rows.count)
        self._chunks.advance(chunk, piece.end_layer)
        return self._send(chunk.members, first_layer, piece.end_layer, is_round=False, now=now)

    def _send_encoding(self, piece: TileSlice, now: float) -> None:
        assert self._encodings
        job, encoding = piece.job, self._encodings.advance(piece.job, piece.end_step)
        work = encoding_work(self._encodings.vision, encoding.first_step, encoding.end_step)
        task = Task(self._pipeline.next_id, 0, 0, [job.rows], [], piece.seconds, encoding)
        self._pipeline.add(SentTask(task, False, [(job.request, job.run)], work, piece.seconds), now)
        self._out.to_workers.append(task)

    def _send(
        self, members: dict[Request, Rows], first: int, end: int, *, is_round: bool, now: float
    ) -> float:
        """Send a task, move its requests on, and return how long it should take."""
        finishing = end == self.machine.layers
        pages = [run for request in members for run in self.memory.unmapped(request)]
        groups = list(members.values())
        work = (
            work_of(groups, self.machine.layers, finishing=True)
            if is_round
            else self._chunks.work(groups, first, end)
        )
        estimate = (self.costs.rounds if is_round else self.costs.slices).seconds(work)
        task = Task(self._pipeline.next_id, first, end, groups, pages, estimate)
        sent = SentTask(task, is_round, [(request, request.run) for request in members], work, estimate)
        self._pipeline.add(sent, now)
        self._out.to_workers.append(task)
        for request, rows in members.items() if finishing else ():
            request.planned += rows.count
            self.memory.publish(request)
            if rows.sample:
                self._last_draw[request] = sent
                if not is_round:
                    request.move_to("decode")
        return estimate
