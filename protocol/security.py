"""CURVE for ZeroMQ over TCP. Both ends derive their key pairs from one shared secret."""

from hashlib import blake2b
from typing import Any, Literal

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85

Purpose = Literal["workers", "admin"]


def key_pair(secret: str, purpose: Purpose, end: Literal["server", "client"]) -> tuple[bytes, bytes]:
    """Return the public and the private key, in Z85."""
    private = z85.encode(blake2b(f"tf-actor {purpose} {end} {secret}".encode(), digest_size=32).digest())
    return zmq.curve_public(private), private


def secure_client(socket: zmq.Socket[Any], secret: str, purpose: Purpose) -> None:
    """Call this before connecting."""
    socket.curve_publickey, socket.curve_secretkey = key_pair(secret, purpose, "client")
    socket.curve_serverkey, _ = key_pair(secret, purpose, "server")


class Doorkeeper:
    """Encrypts a listening socket, and lets in only the one client key. It needs a context of its own."""

    def __init__(self, socket: zmq.asyncio.Socket, secret: str, purpose: Purpose) -> None:
        self._client_key, _ = key_pair(secret, purpose, "client")
        self._authenticator = AsyncioAuthenticator(socket.context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()
        socket.curve_publickey, socket.curve_secretkey = key_pair(secret, purpose, "server")
        socket.curve_server = True

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._client_key

    def stop(self) -> None:
        self._authenticator.stop()
