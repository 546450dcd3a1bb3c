"""The routes of `/dashboard`: the page's files, and the state that it polls.

Polling keeps nothing open for a page, so a stalled one needs no buffer and none can delay a shutdown.
"""

import secrets
from collections.abc import Callable
from importlib.resources import files

import msgspec
from aiohttp import web
from msgspec import Struct

from tf_actor.actors.http.context import context_of
from tf_actor.actors.monitor.listing import foremost
from tf_actor.actors.monitor.observer import Observer, Totals
from tf_actor.actors.monitor.timeline import Row, Span, Timeline
from tf_actor.protocol.messages.relay import VIEWER_HEADER
from tf_actor.protocol.messages.to_admin import Stats
from tf_actor.protocol.pages import PAGE_TOKENS

MAX_ROWS = 40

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


class _Engine(Struct, frozen=True):
    policy: str
    bound: float
    layers: int
    page_tokens: int
    stats: Stats
    streams: int
    totals: Totals
    rows: list[Row]
    running: Span | None


class _State(Struct, frozen=True):
    server: str
    """Differs from one run of the server to the next, as its clock and its count of spans do."""
    model: str
    now: float
    trouble: str
    recorded: int
    spans: list[Span]
    engine: _Engine | None


class Dashboard:
    def __init__(
        self,
        model_name: str,
        observer: Observer,
        timeline: Timeline,
        layers: Callable[[], int],
        clock: Callable[[], float],
    ) -> None:
        self._model_name, self._observer, self._timeline = model_name, observer, timeline
        self._layers, self._clock = layers, clock
        self._server = secrets.token_hex(8)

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
        now, timeline, viewer = self._clock(), self._timeline, _viewer(request)
        timeline.watch(now)
        state = _State(
            server=self._server,
            model=self._model_name,
            now=now,
            trouble=self._observer.trouble,
            recorded=timeline.recorded,
            spans=timeline.since(seen, viewer),
            engine=self._engine(now, viewer),
        )
        return web.Response(
            body=msgspec.json.encode(state), content_type="application/json", headers=_HEADERS
        )

    def _engine(self, now: float, viewer: str) -> _Engine | None:
        observer, scheduler = self._observer, self._observer.scheduler
        if scheduler is None:
            return None
        rows = [observer.row(request, now) for request in foremost(scheduler, MAX_ROWS, viewer)]
        return _Engine(
            policy=scheduler.policy.name,
            bound=scheduler.policy.bound,
            layers=self._layers(),
            page_tokens=PAGE_TOKENS,
            stats=scheduler.stats(),
            streams=sum(each.state == "decode" and not each.paused for each in scheduler.requests.values()),
            totals=observer.totals,
            rows=[*rows, *self._timeline.last_ended(viewer)],
            running=observer.running_span(now, viewer),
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
