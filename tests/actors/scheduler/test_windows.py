"""A cache group with a window holds few pages, and still serves cache hits."""

from tests.actors.scheduler.worlds import LAYERS, SMALL_CPU, has_solo_tokens, run_until_ended, send
from tf_actor.actors.scheduler.calibration import Machine
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.settings import SchedulerSettings

PROMPT = [index % 47 for index in range(2000)]


def test_old_pages_are_freed_and_a_hit_needs_only_the_last():
    machine, settings = (
        Machine(LAYERS, 2, 200, 6400, window=64),
        SchedulerSettings(parallel=2, max_num_batched_tokens=32),
    )
    world = World(settings, machine, SMALL_CPU, Contents(LAYERS, 2, 200, window=64))
    pool, most_held = world.scheduler.memory.pools[1], []
    world.after_event = lambda: most_held.append(sum(map(bool, pool.holders)))
    clients = []
    for name, prompt in ("first", PROMPT), ("again", PROMPT), ("its start", PROMPT[:300]):
        clients.append(send(world, name, prompt, 40, at=world.now))
        run_until_ended(world, clients[-1])

    assert len(pool.holders) < len(PROMPT) // 32 and max(most_held) <= 5
    assert [client.cached for client in clients] == [0, 1984, 0]  # the start's window has been reused since
    assert all(has_solo_tokens(client, groups=2) for client in clients)
