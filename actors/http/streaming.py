"""The headers and the connection of a reply that streams."""

import socket

from aiohttp import web

from tf_actor.actors.http import limits

STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def limit_socket_buffer(request: web.Request) -> None:
    """Left alone, the kernel would take megabytes of tokens from us before a stalled reader showed."""
    if request.transport and (connection := request.transport.get_extra_info("socket")):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.SOCKET_BUFFER_BYTES)


def hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()
