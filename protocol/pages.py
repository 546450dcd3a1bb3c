"""Tokens on the wire, and the keys under which their KV pages are cached."""

from array import array
from collections.abc import Iterable, Mapping
from hashlib import blake2b

PAGE_TOKENS = 32
TOKEN_BYTES = 4
KEY_BYTES = 16


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Pack token ids as 32-bit integers, so that a huge prompt crosses a socket as one copy."""
    return array("i", tokens).tobytes()


def unpack_tokens(packed: bytes | bytearray) -> "array[int]":
    return array("i", packed)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_page_seen(position: int, window: int) -> int:
    """Return the first page that the row at `position` attends to."""
    return max(0, position + 1 - window) // PAGE_TOKENS if window else 0


def page_keys(salt: bytes, packed_tokens: bytes, marks: Mapping[int, bytes] | None = None) -> bytes:
    """Return the salt's key, then one key per full page, each covering everything before it.

    `marks` holds, by page, what else decides a page besides its tokens.
    """
    root = blake2b(salt, digest_size=KEY_BYTES, person=b"salt").digest()
    return root + chain_keys(root, packed_tokens, marks)


def chain_keys(previous: bytes, packed_tokens: bytes, marks: Mapping[int, bytes] | None = None) -> bytes:
    """Return the keys of the full pages that follow the page whose key is `previous`."""
    page_bytes = PAGE_TOKENS * TOKEN_BYTES
    keys = []
    for index in range(len(packed_tokens) // page_bytes):
        page = packed_tokens[index * page_bytes : (index + 1) * page_bytes]
        mark = marks.get(index, b"") if marks else b""
        previous = blake2b(previous + page + mark, digest_size=KEY_BYTES).digest()
        keys.append(previous)
    return b"".join(keys)
