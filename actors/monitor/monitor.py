"""The routes `/metrics`, `/v1/capacity` and `/dashboard`, which show snapshots that the coordinator publishes.

They answer in every state of the engine, and check no key: the gateway says whose a request is.
"""

from types import SimpleNamespace

import msgspec
import prometheus_client
from aiohttp import web

from tf_actor.actors.actor import Recipient, ask
from tf_actor.actors.monitor.dashboard import Dashboard
from tf_actor.actors.monitor.snapshots import Show, ShowCapacity, ShowMetrics
from tf_actor.protocol.messages.relay import CAPACITY_PATH


class Monitor:
    def __init__(self, coordinator: Recipient[Show]) -> None:
        self._coordinator = coordinator

    def add_to(self, application: web.Application) -> None:
        application.router.add_get("/metrics", self._serve_metrics)
        application.router.add_get(CAPACITY_PATH, self._serve_capacity)
        Dashboard(self._coordinator).add_to(application)

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        families = await ask(self._coordinator, ShowMetrics)
        return web.Response(
            body=prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families)),
            headers={"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4, "Cache-Control": "no-store"},
        )

    async def _serve_capacity(self, _: web.Request) -> web.Response:
        capacity = await ask(self._coordinator, ShowCapacity)
        if isinstance(capacity, str):
            return web.Response(status=503, text=capacity)
        return web.Response(body=msgspec.json.encode(capacity), content_type="application/json")
