"""The real supervisor and its actors in this process, before any worker has been launched."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.support.server import PATIENCE_SECONDS, short_folder
from tf_actor.actors.coordinator import Coordinator
from tf_actor.actors.fleet.launcher import Launcher
from tf_actor.actors.supervisor import Supervisor, Wiring
from tf_actor.cli.display import StartupDisplay
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_supervisor import Shutdown
from tf_actor.protocol.settings import ServerSettings, Settings

CTRL_C, SIGTERM = Shutdown("SIGINT", drain=False), Shutdown("SIGTERM")
LOST_PREPARER = Shutdown("A preparer cannot be restarted.", is_failure=True)


@contextlib.contextmanager
def loading_supervisor():
    """Its model never arrives. The future gives its port."""
    settings, port = Settings(server=ServerSettings(port=0)), asyncio.Future()
    with short_folder() as folder:

        def claim(number):
            port.set_result(number)
            return f"ipc://{folder}/admin", None

        launcher = Launcher(settings, folder, print)
        wiring = Wiring(folder, claim, asyncio.Future, None, launcher, StartupDisplay(settings), {})
        yield Supervisor(settings, wiring), port


@pytest.mark.parametrize("order", [CTRL_C, SIGTERM], ids=["at once", "draining"])
async def test_it_stops_at_any_turn_of_its_start(order):
    for turns in range(25):
        with loading_supervisor() as (supervisor, _):
            before = asyncio.all_tasks()
            running = asyncio.create_task(supervisor.run())
            for _ in range(turns):
                await asyncio.sleep(0)
            supervisor.mailbox.offer(order)
            await asyncio.wait_for(running, PATIENCE_SECONDS)
            assert asyncio.all_tasks() <= before


async def test_a_lost_preparer_is_the_error_only_if_it_began_the_drain():
    with loading_supervisor() as (supervisor, _):
        supervisor.mailbox.offer(LOST_PREPARER)
        with pytest.raises(OperatorError, match="A preparer cannot be restarted"):
            await supervisor.run()
    with loading_supervisor() as (supervisor, _):
        supervisor.mailbox.offer(SIGTERM)
        supervisor.mailbox.offer(LOST_PREPARER)
        await supervisor.run()


@pytest.mark.parametrize(
    ("path", "status"), [("metrics", 200), ("dashboard/state", 200), ("v1/capacity", 503)]
)
async def test_a_snapshot_that_is_asked_for_as_the_server_stops_is_answered(monkeypatch, path, status):
    async def stop_with_mail_unread(coordinator):
        await coordinator.mailbox.send(await coordinator.mailbox.take())
        supervisor.mailbox.offer(CTRL_C)
        await asyncio.Future()

    monkeypatch.setattr(Coordinator, "run", stop_with_mail_unread)
    with loading_supervisor() as (supervisor, port):
        running = asyncio.create_task(supervisor.run())
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{await port}/{path}") as response:
                assert response.status == status
        finally:
            supervisor.mailbox.offer(CTRL_C)
            await running
