"""The limit on requests that are open at once, for an engine or a router."""

from aiohttp import web
from aiohttp.typedefs import Handler

from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import overloaded


class OpenRequests:
    def __init__(self) -> None:
        self._count = 0

    async def admit(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        if self._count >= limits.MAX_OPEN_REQUESTS:
            raise overloaded(f"{limits.MAX_OPEN_REQUESTS} requests are already open.")
        self._count += 1
        try:
            return await handler(request)
        finally:
            self._count -= 1
