"""The HTTP routes, and the one path that every request to generate takes."""

import secrets
import time
from functools import partial

from aiohttp import web
from msgspec import Struct

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.bodies import BodyReader
from tf_actor.actors.gateway.channels import Switchboard
from tf_actor.actors.gateway.dialects import openai_replies
from tf_actor.actors.gateway.dialects.reply import ReplyFormat
from tf_actor.actors.gateway.error_responses import shape_errors
from tf_actor.actors.gateway.errors import overloaded, unavailable
from tf_actor.actors.gateway.preparers import Preparers
from tf_actor.actors.gateway.responses import Responder, await_admission
from tf_actor.actors.gateway.transcript import Transcript
from tf_actor.protocol.from_preparer import Vocabulary
from tf_actor.protocol.to_gateway import Availability
from tf_actor.protocol.to_preparer import Dialect, Prepare, ServedModel

_LOADING = "The model is still loading."


class Endpoint(Struct, frozen=True):
    path: str
    dialect: Dialect
    id_prefix: str
    reply_format: type[ReplyFormat]


ENDPOINTS = (
    Endpoint("/v1/chat/completions", "chat", "chatcmpl-", openai_replies.ChatReply),
    Endpoint("/v1/completions", "completions", "cmpl-", openai_replies.CompletionReply),
)


class LoadedModel(Struct, frozen=True):
    served: ServedModel
    vocabulary: Vocabulary
    preparers: Preparers


class Routes:
    def __init__(self, switchboard: Switchboard) -> None:
        self.model: LoadedModel | None = None
        self.availability = Availability(ready=False, detail=_LOADING)
        self._switchboard = switchboard
        self._bodies = BodyReader()
        self._open_requests = 0
        self._started = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[shape_errors])
        self.add_to(application)
        return application

    def add_to(self, application: web.Application) -> None:
        """The application needs `shape_errors` among its middlewares."""
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        for endpoint in ENDPOINTS:
            application.router.add_post(endpoint.path, partial(self._admit, endpoint))

    async def _health(self, request: web.Request) -> web.Response:
        self._ready_model()
        return web.json_response({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        body = openai_replies.model_list(self._loaded_model().served, self._started)
        return web.Response(body=body, content_type="application/json")

    async def _admit(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        if self._open_requests >= limits.MAX_OPEN_REQUESTS:
            raise overloaded(f"{limits.MAX_OPEN_REQUESTS} requests are already open.")
        self._open_requests += 1
        try:
            return await self._generate(endpoint, request)
        finally:
            self._open_requests -= 1

    async def _generate(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        model = self._ready_model()
        order = Prepare(endpoint.id_prefix + secrets.token_hex(12), endpoint.dialect)
        async with self._bodies.read(request) as body:
            prepared = await model.preparers.prepare(order, body)
        self._ready_model()  # preparing can outlast the workers
        with self._switchboard.submit(prepared.generation, partial(_hang_up, request)) as channel:
            await await_admission(channel, model.served.max_model_len)
            reply = endpoint.reply_format(order.id, model.served.name, prepared.options, model.vocabulary)
            transcript = Transcript(prepared, model.vocabulary)
            responder = Responder(channel, transcript, reply, prepared.generation.prompt_length)
            respond = responder.stream if prepared.options.stream else responder.send_whole
            return await respond(request)

    def _loaded_model(self) -> LoadedModel:
        if self.model is None:
            raise unavailable(_LOADING)
        return self.model

    def _ready_model(self) -> LoadedModel:
        if not self.availability.ready:
            raise unavailable(self.availability.detail or "The model is not available.")
        return self._loaded_model()


def _hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()
