"""The routes of `/dashboard`: the page's files, and the state that it polls.

Polling keeps nothing open for a page, so a stalled one needs no buffer and none can delay a shutdown.
"""

from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web

from tf_actor.actors.actor import Recipient, ask
from tf_actor.actors.http.context import context_of
from tf_actor.actors.monitor.snapshots import ShowDashboard
from tf_actor.protocol.messages.relay import VIEWER_HEADER

_ASSET_TYPES = {"css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Dashboard:
    def __init__(self, coordinator: Recipient[ShowDashboard]) -> None:
        self._coordinator = coordinator

    def add_to(self, application: web.Application) -> None:
        application.router.add_get("/dashboard/", _redirect_to_page)
        application.router.add_get("/dashboard/state", self._serve_state)
        for file in files(__package__).iterdir():
            if file.name == "dashboard.html":
                _add_file(application, "/dashboard", file.read_bytes(), "text/html")
            elif content_type := _ASSET_TYPES.get(file.name.rpartition(".")[2]):
                _add_file(application, f"/dashboard/{file.name}", file.read_bytes(), content_type)

    async def _serve_state(self, request: web.Request) -> web.Response:
        try:
            seen = int(request.query.get("seen", "0"))
        except ValueError:
            seen = -1
        if seen < 0:
            return web.Response(status=400, text="`seen` must be a count of spans.", headers=_HEADERS)
        state = await ask(self._coordinator, partial(ShowDashboard, _viewer(request), seen))
        return web.Response(
            body=msgspec.json.encode(state), content_type="application/json", headers=_HEADERS
        )


def _viewer(request: web.Request) -> str:
    """Anyone may send the router's header, so it can only narrow what their own key shows."""
    context, relayed = context_of(request), request.headers.get(VIEWER_HEADER)
    return "/".join(filter(None, [context.tenant.name, relayed])) if relayed else context.viewer


def _add_file(application: web.Application, path: str, body: bytes, content_type: str) -> None:
    async def serve(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    application.router.add_get(path, serve)


async def _redirect_to_page(_: web.Request) -> web.Response:
    """Every address is relative, so that a proxy may put a prefix before them."""
    return web.Response(status=308, headers={"Location": "../dashboard"})
