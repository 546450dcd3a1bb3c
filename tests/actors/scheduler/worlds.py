"""Small simulated servers for the scheduler's tests."""

from dataclasses import replace

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import Contents, solo_run
from tf_actor.actors.simulator.timing import Timing
from tf_actor.actors.simulator.world import World, make_generation
from tf_actor.protocol.families.drafting import Drafting, seating_for
from tf_actor.protocol.families.state import Paged
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Round, Slice, streams_in
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

LAYERS = 30

# In the simulator, a reply with an odd seed mostly repeats itself.
REPEATING, NOVEL = Sampling(seed=1), Sampling(seed=2)

# About a 135M model on two cores: a round takes 10 ms, and 6,000 tokens take 15 s.
SMALL_CPU = Timing(
    LAYERS, weights=0.009, active_share=1, per_row=0.001, per_pair=5e-7, per_key=1e-6, jitter=0.1
)


def make_world(*, pages=8192, timing=SMALL_CPU, contents=False, groups=1, drafter=None, **settings):
    limits, context = SchedulerSettings(**settings), pages * PAGE_TOKENS
    seating = drafter and seating_for(Drafting(), limits, context)
    machine = Machine(LAYERS, pages, context, (Paged(),) * groups, drafter=seating)
    memory = Contents(LAYERS, groups) if contents else None
    return World(limits, machine, timing, memory, drafter=drafter)


def slower(**changes):
    return replace(SMALL_CPU, **changes)


def send(world, name, tokens, max_tokens=1, *, at=0.0, **options):
    """A number of tokens makes a prompt that shares nothing with any other."""
    if isinstance(tokens, int):
        tokens = [index % 47 for index in range(tokens)]
        options["salt"] = name.encode()
    return world.submit(at, make_generation(name, tokens, max_tokens, **options))


def start_streams(world, count=3, max_tokens=20_000):
    return [send(world, f"stream{index}", 32, max_tokens) for index in range(count)]


def run_until_ended(world, *clients):
    world.run(until=lambda: all(client.ending for client in clients))
    assert all(client.ending for client in clients)


def longest_gap(streams):
    return max(gap for stream in streams for gap in stream.gaps)


def first_token_wait(client):
    return client.arrivals[0] - client.sent_at


def decode_share(world, start, end):
    """A round that rides counts for the time that it would have taken alone."""
    tasks = [ran for ran in world.history if start <= ran.start < end]
    rounds = (Round(0, ran.task.groups[: streams_in(ran.task)]) for ran in tasks if ran.is_round)
    return sum(map(world.timing.expected, rounds)) / sum(ran.end - ran.start for ran in tasks)


def chunks_of(world, name):
    """The request's rows in each chunk that it started."""
    firsts = (ran for ran in world.history if isinstance(ran.task, Slice) and ran.task.steps.start == 0)
    return [ran.task.groups[ran.names.index(name)] for ran in firsts if name in ran.names[ran.task.riders :]]


def has_solo_tokens(client, groups=1):
    return client.tokens == solo_run(client.generation, LAYERS, groups)
