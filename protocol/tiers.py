"""The tiers below the device's KV cache, and the names of their entries.

An entry is one page of one state group. Its name is the group, the page's key, and on the disk its owner.
"""

from hashlib import blake2b
from typing import Literal

from msgspec import Struct

from tf_actor.protocol.pages import KEY_BYTES

TierName = Literal["host", "disk"]

OWNER_BYTES = 8
DISK_NAME_BYTES = 1 + KEY_BYTES + OWNER_BYTES
MAX_ENTRIES = 1 << 20
"""Rank 0 keeps each tier's index in memory."""
STUCK_SECONDS = 2.0
"""A restore gives up on a tier that has been reading one entry for so long."""
RESTORE_SECONDS = 1.0
"""A restore that has run for so long stops, so that the scheduler can decide again."""


class Storage(Struct, frozen=True):
    """A tier, as the workers find it when they start."""

    tier: TierName
    limit: int
    entry_bytes: tuple[int, ...]
    """An entry of each group takes so much of the limit."""
    entries: list[bytes] = []
    """The least recently used comes first."""
    strays: list[bytes] = []
    """Only some ranks have these."""


def owner_of(cache_scope: str) -> bytes:
    return blake2b(cache_scope.encode(), digest_size=OWNER_BYTES, person=b"owner").digest()


def entry_name(group: int, key: bytes, owner: bytes = b"") -> bytes:
    return b"%c%b%b" % (group, key, owner)


def group_in(name: bytes) -> int:
    return name[0]


def key_in(name: bytes) -> bytes:
    return name[1 : 1 + KEY_BYTES]


def owner_in(name: bytes) -> bytes:
    return name[1 + KEY_BYTES :]
