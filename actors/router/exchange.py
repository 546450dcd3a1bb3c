"""One request on its way through the router: to a backend, to another if that fails, and its reply back."""

import asyncio
import secrets
import time
from array import array
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from tf_actor.actors.gateway.bodies import Body
from tf_actor.actors.gateway.context import context_of
from tf_actor.actors.gateway.errors import ApiError, unavailable
from tf_actor.actors.gateway.responses import STREAM_HEADERS, limit_socket_buffer
from tf_actor.actors.gateway.routes import Endpoint
from tf_actor.actors.router import policy
from tf_actor.actors.router.backends import Backend, Backends, read_at_most
from tf_actor.actors.router.policy import Demand, Flight
from tf_actor.protocol import relay
from tf_actor.protocol.from_preparer import ReplyOptions, Vocabulary
from tf_actor.protocol.relay import Relay, Resume, Started
from tf_actor.protocol.to_admin import RequestStatus

MAX_ATTEMPTS = 4
MAX_EVENT_BYTES = 4 << 20
MAX_ERROR_BYTES = 64 << 10

_PASSED_HEADERS = ("Content-Type", "Retry-After")
_SIGNS_OF_TOO_LONG = (b"maximum context length", b"prompt is too long", b"exceed_context_size")


class _Lost(Exception):
    """This backend will not finish the request."""


class _HungUp(Exception):
    """The client has gone. It stands for errors that could be taken for the backend's."""


@dataclass(frozen=True)
class Measured:
    demand: Demand
    is_exact: bool
    is_streamed: bool


class Exchange:
    def __init__(
        self, request: web.Request, endpoint: Endpoint, body: Body, measured: Measured, backends: Backends
    ) -> None:
        self._request, self._endpoint, self._body, self._backends = request, endpoint, body, backends
        self._demand, self._is_exact, self._is_streamed = (
            measured.demand,
            measured.is_exact,
            measured.is_streamed,
        )
        self._context = context_of(request)
        self._relay = Relay(
            secrets.token_hex(12), secrets.randbits(63), int(time.time()), self._context.tenant
        )
        self.id = self._context.id = endpoint.id_prefix + self._relay.id
        self._context.prompt_tokens = self._demand.prompt_tokens
        self._arrived_at = time.monotonic()
        self.blocked_since: float | None = None
        """Set while it waits for its client to read."""
        self.resumptions = 0

        self._tried: list[Backend] = []
        self._attempt: asyncio.Task[web.StreamResponse | None] | None = None
        self._flight: Flight | None = None
        self._ending: ApiError | None = None
        self._refusal: web.Response | None = None
        """The last backend's, for the client to see if no other takes the request."""
        self._least_context = 0

        self._response: web.StreamResponse | None = None
        self._started: Started | None = None
        self._fingerprint = ""
        self._tokens = array("i")
        self._events_numbered = 0

    def status(self) -> RequestStatus:
        prompt, flight = self._demand.prompt_tokens, self._flight
        is_decoding = self._context.first_token_at is not None
        left = (
            0
            if is_decoding or not flight
            else (prompt - flight.cached_tokens) * flight.remaining / flight.seconds
        )
        return RequestStatus(
            id=self.id,
            state="decode"
            if is_decoding or (flight and not flight.remaining and not self._is_streamed)
            else "prefill",
            prompt_tokens=prompt,
            prefilled_tokens=prompt - int(left),
            cached_tokens=flight.cached_tokens if flight else 0,
            generated_tokens=self._context.completion_tokens,
            priority=0,
            paused=self.blocked_since is not None,
            age_seconds=time.monotonic() - self._arrived_at,
            max_tokens=self._started.max_tokens if self._started else self._demand.max_tokens or 0,
            backend=self._tried[-1].url if self._tried else "",
        )

    def end(self, error: ApiError) -> None:
        self._ending = error
        self._interrupt()

    def hang_up(self) -> None:
        if self._request.transport:
            self._request.transport.abort()

    async def run(self, long_prompt_tokens: int) -> web.StreamResponse:
        while (
            self._ending is None
            and len(self._tried) < MAX_ATTEMPTS
            and (backend := self._choose(long_prompt_tokens))
        ):
            if (response := await self._try(backend)) is not None:
                return response
        return await self._give_up()

    def _choose(self, long_prompt_tokens: int) -> Backend | None:
        """A prompt that seems to fit nowhere goes to the longest context, which words the refusal or serves it."""
        able = {backend.load: backend for backend in self._backends.up() if self._is_able(backend)}
        longest = (
            0 if self._tried else self._backends.longest_context
        )  # one that has failed over takes what there is
        load = policy.choose(able, self._demand, time.monotonic(), long_prompt_tokens, longest)
        if (
            load is None and self._response is None
        ):  # unless that is down: the client should then wait, not shorten it
            load = next(
                (each for each in able if each.capacity.context >= self._backends.longest_context), None
            )
        return able[load] if load else None

    def _is_able(self, backend: Backend) -> bool:
        capacity = backend.load.capacity
        if backend in self._tried or capacity.context < self._least_context:
            return False
        if self._response is None:
            return True
        return (
            bool(self._started and self._started.is_resumable) and capacity.fingerprint == self._fingerprint
        )

    async def _try(self, backend: Backend) -> web.StreamResponse | None:
        """The attempt is a task of its own, so that it can be ended without ending the reply."""
        self._tried.append(backend)
        self._flight = flight = backend.load.start(self._demand, time.monotonic())
        self._attempt = attempt = asyncio.create_task(self._ask(backend))
        backend.on_silence.add(self._interrupt)
        try:
            await asyncio.wait([attempt])
            return None if attempt.cancelled() else attempt.result()
        except _HungUp:
            raise ConnectionResetError from None
        except (aiohttp.ClientError, asyncio.IncompleteReadError, TimeoutError, ValueError, _Lost):
            return None
        finally:
            attempt.cancel()  # which closes the connection, and so cancels the request there
            backend.on_silence.discard(self._interrupt)
            backend.load.end(flight)

    def _interrupt(self) -> None:
        if self._attempt:
            self._attempt.cancel()

    async def _ask(self, backend: Backend) -> web.StreamResponse | None:
        headers, tail = {**backend.headers, "Content-Type": "application/json"}, self._tokens.tobytes()
        if backend.has_reports:
            resume = (
                Resume(self._started, len(self._tokens), self._events_numbered) if self._started else None
            )
            headers[relay.HEADER] = msgspec.json.encode(
                msgspec.structs.replace(self._relay, resume=resume)
            ).decode()
        headers["Content-Length"] = str(self._body.size + len(tail))
        data = self._large_body(tail) if self._body.is_large else b"".join([*self._body.parts, tail])
        url = backend.url + self._endpoint.path
        async with self._backends.session.post(
            url, data=data, headers=headers, allow_redirects=False
        ) as answer:
            if answer.status != 200:
                return await self._note_refusal(backend, answer)
            backend.served += 1
            if relay.HEADER in answer.headers:
                await self._pass_frames(backend, answer)
            elif self._response is not None:
                raise _Lost
            elif answer.content_type == "text/event-stream":
                await self._pass_events(backend, answer)
            else:
                await self._pass_whole(answer)
        self._context.outcome = "relayed"
        return self._response

    async def _large_body(self, tail: bytes) -> AsyncIterator[bytes]:
        for part in *self._body.parts, tail:
            yield bytes(part)
            await asyncio.sleep(0)

    async def _note_refusal(self, backend: Backend, answer: aiohttp.ClientResponse) -> web.Response | None:
        """Returns it, unless another backend may do better."""
        body = await read_at_most(answer, MAX_ERROR_BYTES)
        if self._response is not None or answer.status in (
            401,
            403,
        ):  # the router's key is at fault, not the client's
            return None
        self._refusal = web.Response(status=answer.status, body=body, headers=_passed_headers(answer))
        if answer.status == 400 and not self._is_exact and any(sign in body for sign in _SIGNS_OF_TOO_LONG):
            self._least_context = backend.load.capacity.context + 1
            return None
        return None if answer.status in (429, 502, 503) else self._refusal

    async def _pass_frames(self, backend: Backend, answer: aiohttp.ClientResponse) -> None:
        """Each is passed on whole or not at all, so the tokens kept are exactly those that the client has."""
        if self._started is None:
            self._started = msgspec.json.decode(answer.headers[relay.HEADER], type=Started)
            self._fingerprint = backend.load.capacity.fingerprint
            await self._begin(web.StreamResponse(headers=STREAM_HEADERS))
        else:
            self.resumptions += 1
        token, is_first = relay.NO_TOKEN, True
        while token != relay.LAST:
            size, token, numbered = relay.read_frame_line(await answer.content.readline())
            if token == relay.LEAVING or size > MAX_EVENT_BYTES:
                raise _Lost
            events = await answer.content.readexactly(size)
            self._events_numbered = numbered
            if token >= 0:
                self._tokens.append(token)
            if token != relay.NO_TOKEN:
                self._note_tokens(backend, 1, is_first)
                is_first = False
            await self._write(events)
        self._started = None  # nothing is left to resume
        await answer.read()  # so that the connection can be used again

    async def _pass_events(self, backend: Backend, answer: aiohttp.ClientResponse) -> None:
        """Only an event's unfinished start is held, so that an error event can always follow."""
        await self._begin(web.StreamResponse(headers=STREAM_HEADERS))
        held = b""
        async for data in answer.content.iter_any():
            held += data
            end = max(
                (at + len(gap) for gap in (b"\n\n", b"\r\n\r\n") if (at := held.rfind(gap)) >= 0), default=0
            )
            events, held = held[:end], held[end:]
            if len(held) > MAX_EVENT_BYTES:
                raise _Lost
            if count := events.count(b"data: {"):
                self._note_tokens(backend, count, is_first=self._context.first_token_at is None)
            await self._write(events)
        if held.strip() not in (b"", b"data: [DONE]"):
            raise _Lost
        await self._write(held)

    async def _pass_whole(self, answer: aiohttp.ClientResponse) -> None:
        await self._begin(web.StreamResponse(headers=_passed_headers(answer)))
        async for data in answer.content.iter_any():
            await self._write(data)

    def _note_tokens(self, backend: Backend, count: int, is_first: bool) -> None:
        self._context.completion_tokens += count
        if is_first and self._flight:
            now = time.monotonic()
            self._context.first_token_at = self._context.first_token_at or now
            backend.load.note_first_token(self._flight, now)

    async def _begin(self, response: web.StreamResponse) -> None:
        limit_socket_buffer(self._request)
        self._response = response
        try:
            await response.prepare(self._request)
        except ConnectionError:
            raise _HungUp from None

    async def _write(self, data: bytes) -> None:
        assert self._response is not None
        self.blocked_since = time.monotonic()
        try:
            await self._response.write(data)
        except ConnectionError:
            raise _HungUp from None
        finally:
            self.blocked_since = None

    async def _give_up(self) -> web.StreamResponse:
        if self._response is None:
            if self._refusal is not None and self._ending is None:
                return self._refusal
            raise self._ending or unavailable("No backend can take this request now.")
        error = self._ending or unavailable(
            "The backend failed, and no other can go on with the same tokens."
        )
        self._context.outcome = error.outcome
        if self._response.content_type != "text/event-stream":
            self.hang_up()  # half of a JSON body cannot be mended
            return self._response
        reply = self._endpoint.reply_format(
            self.id, self._tried[-1].model.id, ReplyOptions(), Vocabulary([], frozenset())
        )
        reply.events_numbered = self._events_numbered
        await self._response.write_eof(reply.stream_error(error))
        return self._response


def _passed_headers(answer: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: answer.headers[name] for name in _PASSED_HEADERS if name in answer.headers}
