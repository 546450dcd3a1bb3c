"""Virtual time: events reach the scheduler in order, and a simulated device answers its tasks."""

import dataclasses
import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tf_actor.actors.scheduler.calibration import Calibration
from tf_actor.actors.scheduler.core import Scheduler
from tf_actor.actors.scheduler.events import Crash, Event, Recovery
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import Blank
from tf_actor.actors.simulator.drafter import DrafterModel, SimulatedDrafter
from tf_actor.actors.simulator.storage import SimulatedStorage, SimulatedTier
from tf_actor.actors.simulator.timing import Timing
from tf_actor.actors.simulator.violations import require
from tf_actor.protocol.messages.generation import (
    AMONG_RELAYED_KEYS,
    Generation,
    PriorityLevel,
    SampledToken,
    Sampling,
    Tile,
    page_marks,
)
from tf_actor.protocol.messages.to_coordinator import Ready, Result, Submit, TaskDone
from tf_actor.protocol.messages.to_gateway import Finished, GenerationEvent, Progress, Refused, Scores, Token
from tf_actor.protocol.messages.to_worker import (
    Abandon,
    Encode,
    Open,
    Prepare,
    Round,
    Rows,
    Slice,
    SlotCommand,
    Task,
    Transfer,
    finished_groups,
    streams_in,
)
from tf_actor.protocol.pages import pack_tokens, page_keys
from tf_actor.protocol.settings import SchedulerSettings

_MAX_EVENTS = 2_000_000
_UNEVEN_ROUTING = 1.1  # Rows reach fewer experts than the scheduler, which assumes even routing, expects.
_GREEDY = Sampling(temperature=0)


def make_generation(
    name: str,
    prompt: Sequence[int],
    max_tokens: int,
    *,
    sampling: Sampling = _GREEDY,
    priority: int = 0,
    caller: str = "",
    user: str = "",
    priority_level: PriorityLevel = AMONG_RELAYED_KEYS,
    salt: bytes = b"",
    tiles: tuple[Tile, ...] = (),
) -> Generation:
    tokens = pack_tokens(prompt)
    keys = page_keys(salt, tokens, page_marks(tiles))
    return Generation(
        name, tokens, len(prompt), max_tokens, sampling, keys, priority, caller, tiles, user, priority_level
    )


@dataclass
class Client:
    """What the sender of one generation saw."""

    generation: Generation
    sent_at: float
    tokens: list[SampledToken] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    scores: list[SampledToken] = field(default_factory=list)
    cached: int = 0
    ending: Finished | Refused | None = None
    ended_at: float = math.inf
    admissions: list[float] = field(default_factory=list)
    pauses: list[float] = field(default_factory=list)
    """At these times its stream was paused for another. `SeatWatch` notes them."""
    worked_until: float = 0.0
    """At this time the device finished the last task that had rows of this generation."""

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


@dataclass(frozen=True)
class Ran:
    task: Task
    names: list[str]
    start: float
    end: float
    answered_at: float
    bound: float
    """The scheduler announced this bound for the gaps that it ends."""

    @property
    def is_round(self) -> bool:
        """Whether it decodes, alone or along with a chunk."""
        return streams_in(self.task) > 0


class World:
    def __init__(
        self,
        settings: SchedulerSettings,
        machine: Machine,
        timing: Timing,
        memory: Blank | None = None,
        seed: int = 0,
        tiers: Sequence[SimulatedTier] = (),
        drafter: DrafterModel | None = None,
    ) -> None:
        """`drafter` is for a machine that has one."""
        self._drafter = (
            SimulatedDrafter(drafter, machine.drafter, seed) if drafter and machine.drafter else None
        )
        self.timing, self.memory = timing, memory or Blank(machine.layers)
        self._vision = machine.vision
        self.rng = random.Random(seed)
        self.storage = SimulatedStorage(tiers, self.memory, random.Random(seed))
        self.now = 0.0
        self.clients: dict[str, Client] = {}
        self.history: list[Ran] = []
        self.reply_delay: Callable[[], float] = lambda: 0.0
        self.after_event: Callable[[], None] = lambda: None
        self.restart_seconds = 1.0
        self.grammar_seconds = self.read_seconds = 0.01
        self.poison: tuple[str, int] | None = None
        """This request's row at this position kills the workers."""
        self._dying = False
        self._bounds: dict[int, float] = {}
        self._events: list[tuple[float, int, Event]] = []
        self._order = itertools.count()
        self._slots: dict[int, Client] = {}
        self._compiled_at: dict[int, float] = {}
        self._read_at: dict[int, dict[int, float]] = {}
        """The keys are slot and position."""
        self._senders: dict[int, Client] = {}

        if timing.active_share < 1:
            machine = dataclasses.replace(machine, expert_share=_UNEVEN_ROUTING * timing.further_share)
        calibration = Calibration(machine, settings)
        probes = (command for command in calibration.commands() if isinstance(command, Task))
        self.scheduler = Scheduler(
            settings, machine, calibration.fit({task.id: self._time(task) for task in probes})
        )
        if tiers:
            self.at(0.0, Recovery(machine.pages, self.storage.describe()))

    def at(self, time: float, event: Event) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def submit(self, time: float, generation: Generation) -> Client:
        # Workers are never told a request's id, so an `Open` is recognised by its own `Sampling` object.
        generation = replace(generation, sampling=replace(generation.sampling))
        self.at(time, Submit(generation))
        client = self.clients[generation.id] = self._senders[id(generation.sampling)] = Client(
            generation, time
        )
        return client

    def run(self, until: Callable[[], object] = lambda: False) -> None:
        """Go on until nothing more happens, or `until` says so."""
        for count in itertools.count():
            if not self._events or until():
                return
            require(count < _MAX_EVENTS, "everything finishes")
            self.now, _, event = heapq.heappop(self._events)
            if isinstance(event, Crash):
                self._lose_workers()
            elif isinstance(event, Ready):
                event = Ready(event.ticket, self.storage.finish(event.ticket))
            commands = self.scheduler.handle(event, self.now)
            self._bounds = {sent.task.id: sent.bound for sent in self.scheduler.in_flight}
            for command in commands.to_workers:
                self._obey(command)
            for message in commands.to_gateway:
                self._hear(message)
            self.after_event()

    def run_until(self, time: float) -> None:
        self.run(until=lambda: self._events[0][0] > time)

    def _lose_workers(self) -> None:
        self._events = [entry for entry in self._events if not isinstance(entry[2], Result | Recovery)]
        heapq.heapify(self._events)
        self.storage.crash()
        self.at(
            self.now + self.restart_seconds, Recovery(self.scheduler.machine.pages, self.storage.describe())
        )
        self.history = [ran for ran in self.history if ran.answered_at <= self.now]
        for client in self.clients.values():
            client.worked_until = min(client.worked_until, self.now)
        self.memory.wipe()
        self._dying = False

    def _time(self, task: Task) -> TaskDone:
        """Return its result, without the tokens."""
        if isinstance(task, Encode):
            assert self._vision
            return TaskDone(task.id, self.timing.draw_encoding(task, self._vision, self.rng))
        readings = task.readings if isinstance(task, Round) else []
        drafting = self._drafter.model.seconds(readings) if self._drafter and readings else 0.0
        return TaskDone(task.id, self.timing.draw(task, self.rng) + drafting, drafting_seconds=drafting)

    def _obey(self, command: SlotCommand) -> None:
        if isinstance(command, Task):
            self._run_task(command)
        elif isinstance(command, Prepare):
            self._prepare(command)
        elif isinstance(command, Transfer):
            earlier_work_ends = self.history[-1].end if self.history else 0.0
            self.at(self.storage.start(command, max(self.now, earlier_work_ends)), Ready(command.ticket))
        elif isinstance(command, Abandon):
            self.storage.abandon(command)
        else:
            self.memory.obey(command)
        if isinstance(command, Open):
            self._slots[command.slot] = self._senders[id(command.sampling)]
            self._slots[command.slot].admissions.append(self.now)
            self._compiled_at[command.slot] = math.inf if command.sampling.grammar else self.now
            self._read_at[command.slot] = {}
            if self._drafter:
                self._drafter.open(command.slot)

    def _prepare(self, order: Prepare) -> None:
        if order.need == "grammar":
            done = self._compiled_at[order.slot] = self.now + self.grammar_seconds
        else:
            done = self.now + self.read_seconds
            self._read_at[order.slot] |= dict.fromkeys(range(order.start, order.end), done)
        self.at(done, Ready(order.ticket))

    def _is_read(self, rows: Rows) -> bool:
        times = self._read_at[rows.slot]
        return all(times.get(at, math.inf) <= self.now for at in range(rows.start, rows.start + rows.count))

    def _run_task(self, task: Task) -> None:
        """Its effects are applied at once, which is sound because the device keeps the order."""
        previous = self.history[-1] if self.history else None
        start = max(self.now, previous.end if previous else 0.0)
        result = self._time(task)
        end = start + result.seconds
        answered_at = max(end + self.reply_delay(), previous.answered_at if previous else 0.0)
        clients = [self._slots[rows.slot] for rows in task.groups]
        for index, (rows, client) in enumerate(zip(task.groups, clients, strict=True)):
            require(client.ending is None, "no task is sent for a request that has ended")
            require(self._compiled_at[rows.slot] <= self.now, "no task waits for a grammar")
            if self.scheduler.machine.reads_inputs and isinstance(task, Slice) and index >= task.riders:
                require(self._is_read(rows), "no slice waits for the disk")
            client.worked_until = end
        names = [client.generation.id for client in clients]
        self.history.append(Ran(task, names, start, end, answered_at, self._bounds[task.id]))
        if not self._dying and any(map(self._is_poison, names, task.groups)):
            self._dying = True
            self.at(answered_at, Crash())
        drawn = self.memory.run(self._with_guesses(task))
        if not self._dying:
            self.at(answered_at, replace(result, tokens=drawn))

    def _with_guesses(self, task: Task) -> Task:
        if not self._drafter:
            return task
        if isinstance(task, Round):
            task = self._drafter.fill_in(
                task, lambda rows: self.memory.foresee(self._slots[rows.slot].generation, rows)
            )
        for rows in finished_groups(task, self.memory.layers):
            self._drafter.note_rows(rows)
        return task

    def _is_poison(self, name: str, rows: Rows) -> bool:
        return bool(self.poison and self.poison[0] == name and 0 <= self.poison[1] - rows.start < rows.count)

    def _hear(self, message: GenerationEvent) -> None:
        client = self.clients[message.id]
        require(client.ending is None, "each request ends exactly once, and nothing follows its end")
        match message:
            case Token():
                client.tokens.append(message.sampled)
                client.arrivals.append(self.now)
            case Scores():
                require(not client.tokens, "scores precede the reply")
                client.scores += message.scored
            case Progress():
                client.cached = message.cached
            case Finished() | Refused():
                client.ending, client.ended_at = message, self.now
