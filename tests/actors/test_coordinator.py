"""The real coordinator and scheduler, with a scripted worker on a virtual clock."""

from collections import deque
from itertools import pairwise

import pytest

from tf_actor.actors.actor import Mailbox
from tf_actor.actors.coordinator import Coordinator, WorkersReady
from tf_actor.actors.scheduler.calibration import Calibration
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.timing import Timing
from tf_actor.protocol.messages.generation import Generation, SampledToken, Sampling
from tf_actor.protocol.messages.to_admin import CancelRequest, ListRequests
from tf_actor.protocol.messages.to_coordinator import Ask, Cancel, Submit, TaskDone
from tf_actor.protocol.messages.to_gateway import Finished, Refused, Token
from tf_actor.protocol.messages.to_worker import Discard, Open, Round, Slice, Task, finished_groups
from tf_actor.protocol.pages import pack_tokens, page_keys
from tf_actor.protocol.settings import SchedulerSettings, Settings

LAYERS, CHUNK_ROWS = 48, 64
LONG_PROMPT = 6 * CHUNK_ROWS
BOUND = 0.1
MACHINE = Machine(layers=LAYERS, pages=512, context=8192)
# A chunk takes about 320 ms, which is three times the bound. Weights cost nothing, so chunks keep their full size.
seconds_for = Timing(LAYERS, weights=0, active_share=1, per_row=0.005, per_pair=0).expected


class Inbox(list):
    async def send(self, message):
        self.append(message)


class ScriptedWorker:
    """Obeys in order, parks rows as a real worker does, and draws each token's own position."""

    def __init__(self):
        self.received, self.unread = [], deque()
        self.parked = {}

    async def send(self, command):
        self.received.append(command)
        self.unread.append(command)

    def obey_next(self):
        match self.unread.popleft():
            case Discard(slot):
                del self.parked[slot]
            case Round() | Slice() as task:
                if isinstance(task, Slice):
                    self._park(task)
                return TaskDone(task.id, seconds_for(task), tuple(map(draw, finished_groups(task, LAYERS))))
        return None

    def _park(self, task):
        for rows in task.chunk:
            assert self.parked.pop(rows.slot, (rows, 0)) == (rows, task.steps.start)
            if task.end_layer < LAYERS:
                self.parked[rows.slot] = rows, task.steps.stop


def draw(rows):
    return (SampledToken(rows.start + rows.count, 0.0),) if rows.sample else ()


class Rig:
    def __init__(self, policy=None):
        self.now = 0.0
        self.settings = SchedulerSettings(
            max_gap_ms=1000 * BOUND, max_num_batched_tokens=CHUNK_ROWS, policy=policy
        )
        self.worker, self.admin = ScriptedWorker(), Inbox()
        self.heard = []
        """What the gateway was told, and when."""
        self.coordinator = Coordinator(
            Mailbox(), self, self.admin, Settings(scheduler=self.settings), lambda: self.now
        )

    async def send(self, event):
        self.heard.append((self.now, event))

    async def start(self):
        calibration = Calibration(MACHINE, self.settings)
        timings = {
            task.id: TaskDone(task.id, seconds_for(task))
            for task in calibration.commands()
            if isinstance(task, Task)
        }
        await self.coordinator.receive(WorkersReady(self.worker, MACHINE, calibration.fit(timings), "", 16))

    async def submit(self, name, prompt_length, max_tokens):
        tokens = pack_tokens(range(prompt_length))
        keys = page_keys(name.encode(), tokens)
        await self.coordinator.receive(
            Submit(Generation(name, tokens, prompt_length, max_tokens, Sampling(), keys))
        )

    async def ask(self, operation):
        await self.coordinator.receive(Ask([b"ticket"], operation))
        return self.admin.pop().answer

    async def run_until(self, condition):
        while not condition():
            assert self.now < 60, "the condition never held"
            if result := self.worker.obey_next():
                self.now += result.seconds
                await self.coordinator.receive(result)

    def events(self, kind, name):
        return [(time, event) for time, event in self.heard if isinstance(event, kind) and event.id == name]

    def token_times(self, name):
        return [time for time, _ in self.events(Token, name)]

    def slot_of(self, prompt_length):
        opened = (command for command in self.worker.received if isinstance(command, Open))
        return next(command.slot for command in opened if command.prompt_length == prompt_length)

    def is_midway_through_chunk(self, index):
        return any(
            rows.start == index * CHUNK_ROWS and step >= len(MACHINE.steps) // 4
            for rows, step in self.worker.parked.values()
        )


def rows_of(slot, commands):
    return [rows for task in commands if isinstance(task, Task) for rows in task.groups if rows.slot == slot]


async def stream_beside_a_long_prompt(policy=None):
    rig = Rig(policy)
    await rig.start()
    await rig.submit("stream", 8, max_tokens=4000)
    await rig.run_until(lambda: len(rig.token_times("stream")) >= 3)
    await rig.submit("long", LONG_PROMPT, max_tokens=1)
    return rig


def longest_gap(times):
    return max(later - earlier for earlier, later in pairwise(times))


async def test_a_stream_gets_tokens_within_the_bound_all_through_a_six_chunk_pass():
    rig = await stream_beside_a_long_prompt()
    await rig.run_until(lambda: rig.events(Finished, "long"))

    chunks = set(rows_of(rig.slot_of(LONG_PROMPT), rig.worker.received))
    assert sorted((rows.start, rows.count) for rows in chunks) == [
        (start, CHUNK_ROWS) for start in range(0, LONG_PROMPT, CHUNK_ROWS)
    ]
    assert longest_gap([*rig.token_times("stream"), rig.now]) <= BOUND
    drawn = [event.sampled.token for _, event in rig.events(Token, "stream")]
    assert drawn == list(range(8, 8 + len(drawn)))


async def test_the_same_pass_freezes_the_stream_when_prompts_run_whole():
    rig = await stream_beside_a_long_prompt("whole")
    await rig.run_until(lambda: rig.events(Finished, "long"))
    assert longest_gap([*rig.token_times("stream"), rig.now]) > 15 * BOUND


async def test_a_stream_is_cancelled_before_the_pass_ends():
    rig = await stream_beside_a_long_prompt()
    await rig.run_until(lambda: rig.is_midway_through_chunk(2))
    cancelled_at, sent, tokens = rig.now, len(rig.worker.received), rig.token_times("stream")

    await rig.coordinator.receive(Cancel("stream"))
    await rig.run_until(lambda: not rig.worker.unread)

    assert rig.events(Finished, "stream") == [(cancelled_at, Finished("stream", "cancelled"))]
    assert rig.token_times("stream") == tokens
    assert rows_of(rig.slot_of(8), rig.worker.received[sent:]) == []
    [(ended_at, ending)] = rig.events(Finished, "long")
    assert ending.reason == "length" and ended_at > cancelled_at


@pytest.mark.parametrize("chunk", [0, 2, 5])
async def test_the_pass_is_cancelled_midway(chunk):
    rig = await stream_beside_a_long_prompt()
    await rig.run_until(lambda: rig.is_midway_through_chunk(chunk))
    cancelled_at, sent, slot = rig.now, len(rig.worker.received), rig.slot_of(LONG_PROMPT)
    listed = {status.id: status for status in (await rig.ask(ListRequests())).requests}
    assert (listed["long"].state, listed["long"].prefilled_tokens) == ("prefill", chunk * CHUNK_ROWS)

    assert (await rig.ask(CancelRequest("long"))).ok
    await rig.run_until(lambda: not rig.worker.parked)
    assert rig.now - cancelled_at <= BOUND
    await rig.run_until(lambda: rig.now > cancelled_at + 10 * BOUND)

    afterwards = rig.worker.received[sent:]
    assert afterwards[0] == Discard(slot)
    assert rows_of(slot, afterwards) == []
    assert rig.events(Finished, "long") == [(cancelled_at, Finished("long", "cancelled"))]
    assert rig.token_times("long") == []
    assert longest_gap([*rig.token_times("stream"), rig.now]) <= BOUND


async def test_before_the_workers_are_ready_everything_is_declined():
    rig = Rig()
    await rig.submit("early", 8, max_tokens=1)
    assert [event.reason for _, event in rig.events(Refused, "early")] == ["unavailable"]
    assert (await rig.ask(ListRequests())).error == "The model is still loading."
