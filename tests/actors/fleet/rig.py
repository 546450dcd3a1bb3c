"""Rank 0's fleet and a real agent in one process."""

import asyncio
import contextlib
from functools import partial

from tests.support.server import PATIENCE_SECONDS, short_folder
from tf_actor.actors.fleet.agent import Agent
from tf_actor.actors.fleet.fleet import Fleet
from tf_actor.actors.fleet.launcher import Launcher
from tf_actor.protocol.messages.to_supervisor import Join
from tf_actor.protocol.messages.to_worker import Start
from tf_actor.protocol.settings import Settings, WorkerSettings
from tf_actor.protocol.system.concurrency import in_background_thread
from tf_actor.protocol.system.identity import software_versions
from tf_actor.protocol.system.placement import Placement
from tf_actor.recipes.setup.node_files import NodeFiles


@contextlib.asynccontextmanager
async def fleet_and_agent(on_progress=print, own_folder=None, own_tables=None, problem=""):
    """The agent is worker 1, on a node called `far`. The caller runs it, and the fleet's `listen`."""
    with short_folder() as folder:
        settings = Settings(workers=WorkerSettings(tp=2))
        launcher = Launcher(settings, folder, print)
        launcher.placements[1] = Placement(1, "hand", "far", 0, 1)
        launcher.spawn = lambda *_: None  # worker 0 never runs
        fleet = Fleet(settings, launcher, on_progress)
        files = NodeFiles(lambda: folder, own_folder, own_tables)

        def fetch(*arguments):
            return in_background_thread(partial(files.fetch, *arguments))

        start = Start(launcher.endpoint, None, 1, 0, 0, 1, {})
        try:
            yield fleet, Agent(Join(1, software_versions(), {}), start, 10, print, fetch)
        finally:
            await asyncio.wait_for(fleet.close(problem), PATIENCE_SECONDS)
