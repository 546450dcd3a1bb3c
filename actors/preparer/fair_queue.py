"""A queue in which keys take turns, so that one key's flood does not keep another from being tokenised."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from tf_actor.protocol.messages.to_preparer import Tenant

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Within a key, those whom its headers name take turns too. The body's `user` is not known yet."""

    def __init__(self) -> None:
        self._keys: dict[str, dict[tuple[str, str], deque[T]]] = {}
        self._count, self._arrival = 0, asyncio.Event()

    def __len__(self) -> int:
        return self._count

    def put(self, tenant: Tenant, item: T) -> None:
        key, _, relayed_key = tenant.name.partition("/")
        self._keys.setdefault(key, {}).setdefault((relayed_key, tenant.user), deque()).append(item)
        self._count += 1
        self._arrival.set()

    async def get(self) -> T:
        while not self._count:
            self._arrival.clear()
            await self._arrival.wait()
        return self.take()

    def take(self) -> T:
        """The key and the user whose turn it is go to the back."""
        users = self._keys.pop(key := next(iter(self._keys)))
        items = users.pop(user := next(iter(users)))
        item = items.popleft()
        if items:
            users[user] = items
        if users:
            self._keys[key] = users
        self._count -= 1
        return item
