"""The monitor: hears what the coordinator sees, and shows it at `/metrics` and `/dashboard`."""

import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from tf_actor.actors.monitor.dashboard import Dashboard
from tf_actor.actors.monitor.metrics import Metrics
from tf_actor.actors.monitor.observer import Observer
from tf_actor.actors.monitor.timeline import Timeline
from tf_actor.actors.scheduler.capacity import capacity_of
from tf_actor.protocol.messages.relay import CAPACITY_PATH


class Monitor:
    """Not an actor: it decides nothing, never waits, and has nothing to run or close.

    The supervisor makes one, and wires it in three places:

        monitor = Monitor(served_model_name or model)
        Coordinator(mailbox, gateway, admin, monitor=monitor)
        monitor.add_to(application)      # the gateway's, before it listens
        monitor.layers = machine.layers  # once the model is known

    `add_to` adds GET `/metrics`, `/v1/capacity`, `/dashboard` and paths under `/dashboard/`.
    They answer in every state of the engine, and check no key: the gateway says whose a request is.
    """

    def __init__(self, model_name: str = "", clock: Callable[[], float] = time.monotonic) -> None:
        self.layers = 0
        """The height of the dashboard's timeline."""
        self.fingerprint = ""
        """Of all that decides the engine's replies."""
        name = model_name.encode(errors="replace").decode()  # a folder's name need not be UTF-8
        self._metrics, timeline = Metrics(), Timeline()
        self.observer = Observer(self._metrics, timeline)
        self._metrics.report_engine(name, self.observer)
        self._dashboard = Dashboard(name, self.observer, timeline, lambda: self.layers, clock)

    def add_to(self, application: web.Application) -> None:
        application.router.add_get("/metrics", self._metrics.serve)
        application.router.add_get(CAPACITY_PATH, self._serve_capacity)
        self._dashboard.add_to(application)

    async def _serve_capacity(self, _: web.Request) -> web.Response:
        if self.observer.trouble or self.observer.scheduler is None:
            return web.Response(status=503, text=self.observer.trouble)
        body = msgspec.json.encode(capacity_of(self.observer.scheduler, self.fingerprint))
        return web.Response(body=body, content_type="application/json")
