"""Typed msgspec messages over ZeroMQ, between rank 0 (the hub) and other processes (the spokes).

Over TCP, a link always needs a secret.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq
import zmq.asyncio

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.security import Doorkeeper, Purpose, secure_client
from tf_actor.protocol.system.folders import remake, socket_path, usable_folder

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 16_384
"""This is well above what can be in flight: an `Open` and a `Discard` for each slot, and two tasks."""
MAX_MESSAGE_BYTES = 256 * 1024 * 1024

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")


def tcp_endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _prepare(socket: zmq.Socket[Any], endpoint: str, secret: str | None) -> None:
    assert secret or socket_path(endpoint)
    socket.hwm, socket.maxmsgsize, socket.ipv6 = MAX_QUEUED_MESSAGES, MAX_MESSAGE_BYTES, "[" in endpoint


def connect(socket: zmq.Socket[Any], endpoint: str, secret: str | None, purpose: Purpose = "workers") -> None:
    _prepare(socket, endpoint, secret)
    if secret:
        secure_client(socket, secret, purpose)
    socket.connect(endpoint)


class Listener:
    """A bound ROUTER socket."""

    def __init__(
        self, endpoint: str, secret: str | None, purpose: Purpose, limits: tuple[int, int] | None = None
    ) -> None:
        """`limits` are the messages queued for a peer, and the bytes in one."""
        self._context = zmq.asyncio.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        _prepare(self.socket, endpoint, secret)
        # A connection takes its linger from the bind. At the default, one that breaks with messages queued just
        # as the socket closes waits for them for ever, and `close` with it.
        self.socket.linger = 0
        if limits:
            self.socket.hwm, self.socket.maxmsgsize = limits
        self._doorkeeper = Doorkeeper(self.socket, secret, purpose) if secret else None
        try:
            self._bind(endpoint)
        except OperatorError:
            self.close()
            raise

    def _bind(self, endpoint: str) -> None:
        try:
            self.socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise OperatorError(f"Cannot listen at {endpoint}: {zmq.strerror(error.errno or 0)}.") from error
        self.endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._path = socket_path(endpoint)
        self._folder_owner = self._path.parent.stat().st_uid if self._path else None

    def restore(self) -> None:
        """If its file has been removed, listen there again, as far as that is possible and safe."""
        if (path := self._path) is None:
            return
        with contextlib.suppress(OSError, OperatorError):
            if not path.exists() and (remake(path.parent) or path.parent.stat().st_uid == self._folder_owner):
                self._rebind(path)

    def restore_or_move(self) -> None:
        """Listen again, in a spare folder if need be. The peers must be told the endpoint afterwards."""
        if self._path:
            path = usable_folder(self._path.parent) / self._path.name
            if not path.is_socket():
                self._rebind(path)

    def _rebind(self, path: Path) -> None:
        with contextlib.suppress(zmq.ZMQError):  # an attempt that failed has unbound it already
            self.socket.unbind(self.endpoint)
        self._bind(f"ipc://{path}")

    def close(self, linger_ms: int = 0) -> None:
        if self._doorkeeper:
            self._doorkeeper.stop()
        self.socket.close(linger=linger_ms)
        self._context.destroy(linger=0)


class Hub(Generic[Incoming, Outgoing]):
    """Rank 0's end. A spoke can be written to once it has spoken; messages to a dead one are dropped."""

    def __init__(self, endpoint: str, incoming: Any, secret: str | None = None) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._listener = Listener(endpoint, secret, "workers")

    @property
    def endpoint(self) -> str:
        return self._listener.endpoint

    def restore(self) -> None:
        """Make sure that new spokes can connect, which may change `endpoint`."""
        self._listener.restore_or_move()

    async def receive(self) -> tuple[bytes, Incoming]:
        """Return the next message, and the address of the spoke that sent it."""
        while True:
            spoke, *frames = await self._listener.socket.recv_multipart()
            try:
                return spoke, self._decoder.decode(frames[0])
            except msgspec.MsgspecError as error:
                log.warning("Ignored a message that this version cannot read: %.200r", str(error))

    async def send(self, message: Outgoing, *spokes: bytes) -> None:
        payload = msgspec.msgpack.encode(message)
        for spoke in spokes:
            await self._listener.socket.send_multipart([spoke, payload])

    def close(self, linger_ms: int = 0) -> None:
        self._listener.close(linger_ms)


class Spoke(Generic[Incoming, Outgoing]):
    """The other end, for a process that blocks on it. It belongs to one thread."""

    def __init__(self, endpoint: str, incoming: Any, secret: str | None = None) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        connect(self._socket, endpoint, secret)

    def receive(self) -> Incoming:
        return self._decoder.decode(self._socket.recv())

    def has_message(self, wait_ms: int = 0) -> bool:
        return bool(self._socket.poll(wait_ms))

    def send(self, message: Outgoing) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        """Close, allowing a second for the last messages to leave."""
        self._context.destroy(linger=1000)


class AsyncSpoke(Generic[Incoming, Outgoing]):
    """The other end, for a process with an event loop. What cannot be sent at once is dropped."""

    def __init__(self, endpoint: str, incoming: Any, secret: str | None = None) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.immediate = True  # nothing stale waits for a connection
        connect(self._socket, endpoint, secret)

    async def receive(self) -> Incoming:
        return self._decoder.decode(await self._socket.recv())

    async def send(self, message: Outgoing) -> None:
        with contextlib.suppress(zmq.Again):
            await self._socket.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)

    def close(self) -> None:
        self._context.destroy(linger=500)
