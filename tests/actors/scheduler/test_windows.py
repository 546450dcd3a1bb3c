"""A cache group with a window holds few pages, and still serves cache hits."""

from tests.actors.scheduler.worlds import LAYERS, SMALL_CPU, has_solo_tokens, run_until_ended, send
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.families.state import Paged, Windowed
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.settings import SchedulerSettings

STATE = Paged(), Windowed((), 64)
PROMPT = [index % 47 for index in range(2000)]


def test_old_pages_are_freed_and_a_hit_needs_only_the_last():
    machine, settings = (
        Machine(LAYERS, 200, 6400, STATE),
        SchedulerSettings(parallel=2, max_num_batched_tokens=32),
    )
    world = World(settings, machine, SMALL_CPU, Contents(LAYERS, 2, window=64))
    pool, most_held = world.scheduler.memory.groups[1].pool, []
    world.after_event = lambda: most_held.append(sum(map(bool, pool.holders)))
    clients, long = [], PROMPT * 2
    for name, prompt in ("first", long), ("again", long), ("most of it", long[:3500]):
        clients.append(send(world, name, prompt, 40, at=world.now))
        run_until_ended(world, clients[-1])

    assert len(pool.holders) < len(long) // 32 and max(most_held) <= 5
    first, again, most = (client.cached for client in clients)
    assert (first, again) == (0, 3968) and most < 3488  # its own window's pages have been reused since
    assert all(has_solo_tokens(client, groups=2) for client in clients)


def test_long_prompts_push_out_neither_a_conversations_end_nor_a_shared_start():
    world = World(
        SchedulerSettings(parallel=2, max_num_batched_tokens=32), Machine(LAYERS, 400, 6400, STATE), SMALL_CPU
    )
    branches = [PROMPT[:500] + [turn] * 300 for turn in (1, 2)]
    cached = []
    for index, prompt in enumerate([PROMPT, branches[0], 3000, 3000, PROMPT, branches[1]]):
        client = send(world, str(index), prompt, at=world.now)
        run_until_ended(world, client)
        cached.append(client.cached)
    assert cached[-2:] == [1984, 480]


def test_a_chunk_that_is_cut_again_gives_its_pages_back():
    world = World(SchedulerSettings(max_gap_ms=3000), Machine(LAYERS, 400, 6400, STATE), SMALL_CPU)
    send(world, "long", 3000)
    world.run(until=lambda: world.history)
    [table] = world.scheduler.memory.groups[1].tables.values()
    held = len(table.pages)
    world.at(world.now, SetSettings(max_gap_ms=20))
    world.run(until=lambda: sum(ran.task.first_layer == 0 for ran in world.history) > 1)
    assert len(table.pages) < held / 2
