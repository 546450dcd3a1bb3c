"""The gateway actor: owns the HTTP server and the preparers, and hears from the coordinator."""

import asyncio
import errno
from collections.abc import Callable
from functools import partial
from pathlib import Path

from aiohttp import web

from tf_actor.actors.actor import Actor, Mailbox, Recipient
from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.access import Guard
from tf_actor.actors.gateway.channels import Switchboard
from tf_actor.actors.gateway.connections import MAX_HEADER_BYTES, MAX_HEADERS, Connections
from tf_actor.actors.gateway.error_responses import shape_errors
from tf_actor.actors.gateway.preparers import Preparers
from tf_actor.actors.gateway.request_log import RequestLog
from tf_actor.actors.gateway.routes import LoadedModel, Routes
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import AccessSettings
from tf_actor.protocol.to_coordinator import FromGateway
from tf_actor.protocol.to_gateway import Availability, ToGateway
from tf_actor.protocol.to_preparer import ServedModel

__all__ = ["Gateway", "ServedModel"]

_SHUTTING_DOWN = "The server is shutting down."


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
        self._connections = Connections()
        self._request_log = RequestLog()
        self._application = self._make_application(guard or Guard(AccessSettings(), keys={}))
        if add_routes:
            add_routes(self._application)
        self._listener: asyncio.Server | None = None
        self._runner: web.AppRunner | None = None
        self._preparers: Preparers | None = None
        self._chores: list[asyncio.Task[None]] = []

    def _make_application(self, guard: Guard) -> web.Application:
        outermost_first = (
            self._request_log.record,
            self._connections.track,
            shape_errors,
            self._connections.refuse_surplus,
            guard.check,
        )
        application = web.Application(middlewares=outermost_first)
        application.on_response_prepare.append(guard.add_headers)
        self._routes.add_to(application)
        return application

    async def receive(self, message: ToGateway) -> None:
        """Never waits: the coordinator may be waiting on this mailbox."""
        if isinstance(message, Availability):
            self._routes.availability = message
        else:
            self._switchboard.deliver(message)

    async def listen(self, host: str, port: int) -> int:
        """Start answering, with 503 until a model is ready. Returns the port, which matters for port 0."""
        runner = web.AppRunner(
            self._application,
            handler_cancellation=True,
            access_log=None,
            logger=self._request_log.http_logger,
            max_headers=MAX_HEADERS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            shutdown_timeout=limits.CLOSE_SECONDS,
        )
        await runner.setup()
        assert runner.server
        accept = partial(self._connections.accept, runner.server)
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                accept, host, port, backlog=limits.MAX_OPEN_REQUESTS
            )
        except (OSError, OverflowError, UnicodeError) as error:
            await runner.cleanup()
            raise OperatorError(f"Cannot listen on {host}:{port}: {_explain(error)}.") from error
        self._runner = runner
        self._request_log.start()
        self._chores = [
            asyncio.create_task(self._switchboard.forward_messages()),
            asyncio.create_task(self._switchboard.keep_time()),
        ]
        return int(self._listener.sockets[0].getsockname()[1])

    async def load(self, served: ServedModel) -> None:
        """Start the preparers, and return when they are ready."""
        self._preparers = Preparers(served, self._runtime_dir)
        vocabulary = await self._preparers.start()
        self._routes.model = LoadedModel(served, vocabulary, self._preparers)

    async def close(self) -> None:
        """Let finished replies leave, end the others with an error, and stop. Safe in any state."""
        while not self.mailbox.is_empty():
            await self.receive(await self.mailbox.take())
        self._routes.availability = Availability(ready=False, detail=_SHUTTING_DOWN)
        self._switchboard.fail_all(_SHUTTING_DOWN)
        if self._listener:
            self._listener.close()
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()
        if self._preparers:
            await self._preparers.close()
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._request_log.close()


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return "the port is in use. Stop the program that holds it, or choose another with --port"
    return str(error).rstrip(".")
