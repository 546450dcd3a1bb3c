"""Rank 0's exchange of orders and answers with one life of a preparer."""

import asyncio
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tf_actor.actors.preparer.main import run_preparer
from tf_actor.protocol.messages.from_preparer import FromPreparer, Prepared
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_preparer import BodyPart, Order, ServedModel, ToPreparer
from tf_actor.protocol.system.concurrency import first_of
from tf_actor.protocol.system.link import Hub
from tf_actor.protocol.system.process import spawn

STANDSTILL_SHARE = 0.1
"""A preparer is given up if it is stopped for this share of a time limit, or gets less processor time."""


class EndedError(Exception):
    """The process ended without answering."""


class StalledError(Exception):
    """The process was kept from running, which is no fault of its request's."""


class PreparerProcess:
    """It has its own socket, so its successor never hears a late answer."""

    def __init__(self, served: ServedModel, socket_path: Path, niceness: int, kind: str) -> None:
        self._socket_path = socket_path
        self._hub: Hub[FromPreparer, ToPreparer] = Hub(f"ipc://{socket_path}", FromPreparer)
        self._address = b""
        arguments = self._hub.endpoint, msgspec.msgpack.encode(served), niceness, kind
        try:
            self.child = spawn(socket_path.name, run_preparer, *arguments)
        except OSError:
            self._close_socket()
            raise

    async def send(self, order: Order, parts: list[bytearray]) -> None:
        for part in parts:
            await self._hub.send(BodyPart(bytes(part)), self._address)
            if len(parts) > 1:
                await asyncio.sleep(0)  # a send never waits, so let tokens out in between
        await self._hub.send(order, self._address)

    async def receive(self, seconds: float) -> FromPreparer:
        """Raises TimeoutError if the process worked on for that long."""
        cpu_before, patience = self.child.cpu_seconds(), seconds * STANDSTILL_SHARE
        answer = asyncio.create_task(self._receive_whole())
        end = asyncio.create_task(self.child.ended(patience))
        await first_of(answer, end, asyncio.sleep(seconds))
        if not answer.cancelled():
            return answer.result()
        if self.child.is_gone:
            raise EndedError
        if end.cancelled() and self.child.cpu_seconds() - cpu_before >= patience:
            raise TimeoutError
        raise StalledError

    async def _receive_whole(self) -> FromPreparer:
        """Join an answer with the tiles that came ahead of it."""
        tiles = []
        while True:
            self._address, answer = await self._hub.receive()
            if not isinstance(answer, Tile):
                break
            tiles.append(answer)
        if isinstance(answer, Prepared):
            return replace(answer, generation=replace(answer.generation, tiles=tuple(tiles)))
        return answer

    async def stop(self) -> None:
        self._close_socket()
        await self.child.stop()

    def _close_socket(self) -> None:
        self._hub.close()
        self._socket_path.unlink(missing_ok=True)
