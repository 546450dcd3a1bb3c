import asyncio

import pytest

from tests.actors.fleet.rig import fleet_and_agent
from tests.actors.scheduler.worlds import LAYERS, SMALL_CPU, has_solo_tokens, send
from tests.support.server import PATIENCE_SECONDS
from tf_actor.actors.fleet import ranks
from tf_actor.actors.fleet.loading import Room, refit_cache
from tf_actor.actors.fleet.ranks import LocalRank, RankFailure
from tf_actor.actors.scheduler.events import Crash, Recovery
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_agent import Welcome
from tf_actor.protocol.messages.to_worker import Task
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.protocol.system.concurrency import first_of
from tf_actor.protocol.system.identity import checkpoint_fingerprint

MACHINE = Machine(LAYERS, pages=100, context=40 * PAGE_TOKENS)


@pytest.mark.parametrize(("that_fit", "pages"), [(500, 100), (70, 70), (40, 40), (39, 40)])
def test_a_restart_takes_the_pages_that_fit(that_fit, pages):
    assert refit_cache(MACHINE, Room(that_fit, None)) == pages


def test_a_restart_without_room_for_the_context_fails():
    with pytest.raises(RankFailure, match="640 tokens, less than the context of 1,280"):
        refit_cache(MACHINE, Room(20, None))


def test_streams_keep_their_tokens_in_a_smaller_cache():
    world = World(SchedulerSettings(), MACHINE, SMALL_CPU, Contents(LAYERS, 1))
    handle, later_pages = world.scheduler.handle, set()

    def resizing(event, now):
        if isinstance(event, Recovery):
            event = Recovery(pages=40)
            later_pages.clear()
        commands = handle(event, now)
        tasks = [command for command in commands.to_workers if isinstance(command, Task)]
        later_pages.update(page for task in tasks for run in task.new_pages for page in run.pages)
        return commands

    world.scheduler.handle = resizing
    clients = [send(world, name, 600, 300) for name in "abc"]
    world.at(4, Crash())
    world.run()
    assert all(map(has_solo_tokens, clients))
    assert max(later_pages) < 40 == world.scheduler.stats().pages


async def test_a_process_that_cannot_be_started_is_a_failure_to_try_again():
    def spawn(life):
        raise OSError(24, "Too many open files")

    with pytest.raises(RankFailure, match=r"Worker 0 could not be started: .*Too many open files"):
        await LocalRank(0, spawn).launch(2)


async def test_weights_that_changed_on_another_node_end_rank_0(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("old")
    async with fleet_and_agent(own_folder=str(tmp_path)) as (fleet, agent):
        running = asyncio.create_task(agent.run())

        async def launch_after_a_change():
            await fleet.prepare(Welcome("model", None), asyncio.sleep(0, checkpoint_fingerprint(tmp_path)))
            (tmp_path / "model.safetensors").write_text("newer")
            await fleet.launch()
            await asyncio.sleep(PATIENCE_SECONDS)

        with pytest.raises(OperatorError, match=r"1 on far cannot be restarted.*safetensors has changed"):
            await first_of(launch_after_a_change(), fleet.listen())
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


@pytest.mark.parametrize("problem", ["", "Rank 0 failed."])
async def test_rank_0_closes_as_soon_as_its_agent_has_read_why(tmp_path, monkeypatch, problem):
    monkeypatch.setattr(ranks, "_FAREWELL_SECONDS", 2 * PATIENCE_SECONDS)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("old")
    async with fleet_and_agent(own_folder=str(tmp_path), problem=problem) as (fleet, agent):
        running = asyncio.create_task(agent.run())
        fingerprint = asyncio.sleep(0, checkpoint_fingerprint(tmp_path))
        await first_of(fleet.prepare(Welcome("model", None), fingerprint), fleet.listen())
    [ending] = await asyncio.gather(running, return_exceptions=True)
    assert str(ending or "") == problem
