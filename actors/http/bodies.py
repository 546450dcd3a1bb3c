"""Reads request bodies within their limits, without ever holding up the event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, overloaded

_PART_BYTES = 256 * limits.KIB


class Body:
    """Unpacked bytes, in parts that are quick to copy and few enough for a preparer's socket."""

    def __init__(self) -> None:
        self.parts = [bytearray()]
        self.size = 0

    @property
    def is_large(self) -> bool:
        return self.size > limits.SMALL_BODY_BYTES

    def append(self, data: bytes) -> None:
        if len(self.parts[-1]) >= _PART_BYTES:
            self.parts.append(bytearray())
        self.parts[-1] += data
        self.size += len(data)

    def with_insertion(self, at: int, data: bytes) -> list[bytes | bytearray]:
        """Return its parts, with `data` before the byte `at`. Only one of them is copied."""
        parts: list[bytes | bytearray] = []
        for part in self.parts:
            parts += [part[:at], data, part[at:]] if 0 <= at < len(part) else [part]
            at -= len(part)
        return parts

    def take_tail(self, size: int) -> bytes:
        if size > self.size:
            raise ApiError(400, "The body is shorter than its headers say.")
        tail = b""
        while missing := size - len(tail):
            last = self.parts.pop()
            tail = bytes(last[-missing:]) + tail
            self.parts += [last[:-missing]] if len(last) > missing else []
        self.size -= size
        return tail


class BodyReader:
    def __init__(self) -> None:
        self._large_bodies: set[Body] = set()

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[Body]:
        """Yield the request's body, which counts against the shared limit until the block ends."""
        body = Body()
        try:
            await self._fill(body, request)
            yield body
        finally:
            self._large_bodies.discard(body)
            body.parts = []

    async def _fill(self, body: Body, request: web.Request) -> None:
        _check_size(request.content_length or 0)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while data := await request.content.read(_PART_BYTES):
                    body.append(data)
                    if body.is_large:
                        self._charge(body)
                        await asyncio.sleep(0)  # unpacking would otherwise never yield
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {limits.BODY_SECONDS:g} s.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The body does not match its Content-Encoding or its length.") from None

    def _charge(self, body: Body) -> None:
        _check_size(body.size)
        self._large_bodies.add(body)
        if sum(held.size for held in self._large_bodies) > limits.MAX_HELD_BODY_BYTES:
            raise overloaded("Too many large requests are waiting to be read.")


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {limits.MAX_BODY_BYTES} bytes.", code="request_too_large")
