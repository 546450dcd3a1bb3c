"""The router's `/metrics`. Each backend has its own for the rest."""

from collections.abc import Iterator

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tf_actor.actors.router.backends import Backends
from tf_actor.actors.router.routes import Routes


class Metrics(Collector):
    def __init__(self, backends: Backends, routes: Routes) -> None:
        self._backends, self._routes = backends, routes

    async def serve(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4, "Cache-Control": "no-store"}
        return web.Response(body=prometheus_client.generate_latest(self), headers=headers)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("tf_actor_router_backend_up", "1 while it takes requests.", labels=["backend"])
        running = GaugeMetricFamily(
            "tf_actor_router_open_requests", "Requests that it has now.", labels=["backend"]
        )
        served = CounterMetricFamily(
            "tf_actor_router_requests", "Requests that it has accepted.", labels=["backend"]
        )
        for backend in self._backends:
            up.add_metric([backend.url], backend.state == "up")
            running.add_metric([backend.url], len(backend.load.flights))
            served.add_metric([backend.url], backend.served)
        yield from (up, running, served)
        yield CounterMetricFamily(
            "tf_actor_router_resumptions", "Streams moved to another backend.", self._routes.resumptions
        )
