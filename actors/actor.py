"""An actor owns its state, has one bounded mailbox and handles one message at a time."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

MAILBOX_SIZE = 4096

Message = TypeVar("Message")
Answer = TypeVar("Answer")
Accepts = TypeVar("Accepts", contravariant=True)


class Recipient(Protocol[Accepts]):
    """All that one actor may know of another."""

    async def send(self, message: Accepts) -> None:
        """Deliver a message, waiting while the mailbox is full."""


class Mailbox(Generic[Message]):
    """A mailbox is made before its actor, so that two actors can be given each other's address."""

    def __init__(self, size: int = MAILBOX_SIZE) -> None:
        self._queue: asyncio.Queue[Message] = asyncio.Queue(size)

    async def send(self, message: Message) -> None:
        await self._queue.put(message)

    def offer(self, message: Message) -> None:
        """Deliver a message that may be lost if the mailbox is full, from code that cannot wait."""
        if not self._queue.full():
            self._queue.put_nowait(message)

    async def take(self) -> Message:
        return await self._queue.get()

    def is_empty(self) -> bool:
        return self._queue.empty()


async def ask(actor: Recipient[Message], question: Callable[[Recipient[Answer]], Message]) -> Answer:
    """Send the message that `question` makes of a return address, and wait for the answer."""
    reply: Mailbox[Answer] = Mailbox()
    await actor.send(question(reply))
    return await reply.take()


class Actor(ABC, Generic[Message]):
    def __init__(self, mailbox: Mailbox[Message]) -> None:
        self.mailbox = mailbox

    @abstractmethod
    async def receive(self, message: Message) -> None:
        """Handle one message."""

    async def run(self) -> None:
        """Handle messages until cancelled."""
        while True:
            await self.receive(await self.mailbox.take())
