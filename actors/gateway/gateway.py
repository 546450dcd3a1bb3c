"""The gateway actor: owns the HTTP server and the preparers, and hears from the coordinator."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from tf_actor.actors.actor import Actor, Mailbox, Recipient
from tf_actor.actors.gateway.channels import Switchboard
from tf_actor.actors.gateway.routes import LoadedModel, Routes
from tf_actor.actors.http.access import Guard
from tf_actor.actors.http.errors import SHUTTING_DOWN
from tf_actor.actors.http.server import HttpServer
from tf_actor.actors.preparer.pool import PreparerLost, Preparers
from tf_actor.protocol.messages.to_coordinator import FromGateway
from tf_actor.protocol.messages.to_gateway import Availability, ToGateway
from tf_actor.protocol.messages.to_preparer import ServedModel
from tf_actor.protocol.settings import AccessSettings
from tf_actor.protocol.system.concurrency import Background, all_of

__all__ = ["Gateway", "ServedModel"]


class Gateway(Actor[ToGateway]):
    def __init__(
        self,
        mailbox: Mailbox[ToGateway],
        coordinator: Recipient[FromGateway],
        runtime_dir: Path,
        add_routes: Callable[[web.Application], None] | None = None,
        guard: Guard | None = None,
    ) -> None:
        """The default guard is that of a local server without keys."""
        super().__init__(mailbox)
        self._runtime_dir = runtime_dir
        self._switchboard = Switchboard(coordinator)
        self._routes = Routes(self._switchboard)
        self._server = HttpServer(guard or Guard(AccessSettings(), keys={}))
        self._routes.add_to(self._server.application)
        if add_routes:
            add_routes(self._server.application)
        self._preparers: Preparers | None = None
        self._background = Background()

    async def run(self) -> None:
        """Raises what any of its tasks does: without one of them, requests would hang."""
        chores = self._switchboard.forward_messages(), self._switchboard.keep_time()
        await all_of(super().run(), *chores, self._background.watch())

    async def receive(self, message: ToGateway) -> None:
        """Never waits: the coordinator may be waiting on this mailbox."""
        if isinstance(message, Availability):
            self._routes.availability = message
        else:
            self._switchboard.deliver(message)

    async def listen(self, host: str, port: int) -> int:
        """Start answering, with 503 until a model is ready. Returns the port, which matters for port 0."""
        return await self._server.listen(host, port)

    async def load(
        self,
        served: ServedModel,
        fetch: Callable[[], Awaitable[None]] | None = None,
        on_lost: Callable[[str], None] | None = None,
    ) -> None:
        """Start the preparers, and return when they are ready.

        `fetch` brings back the model's files. If a preparer cannot be replaced, `on_lost` is told why, or else
        `run` raises it.
        """
        self._preparers = Preparers(served, self._runtime_dir, fetch=fetch)
        vocabulary = await self._preparers.start()
        self._background.start(_watch(self._preparers, on_lost))
        self._routes.model = LoadedModel(served, vocabulary, self._preparers)

    async def close(self) -> None:
        """Let finished replies leave, end the others with an error, and stop. Safe in any state."""
        while not self.mailbox.is_empty():
            await self.receive(await self.mailbox.take())
        self._routes.availability = Availability(ready=False, detail=SHUTTING_DOWN)
        self._switchboard.fail_all(SHUTTING_DOWN)
        await self._server.close()
        if self._preparers:
            await self._preparers.close()
        await self._background.cancel()


async def _watch(preparers: Preparers, on_lost: Callable[[str], None] | None) -> None:
    try:
        await preparers.watch()
    except PreparerLost as error:
        if on_lost is None:
            raise
        on_lost(str(error))
