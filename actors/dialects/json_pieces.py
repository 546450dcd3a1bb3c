"""JSON that is too large to encode or copy at once without holding up other streams."""

from collections.abc import Iterator

from msgspec.json import encode

from tf_actor.actors.http import limits


class EncodedList:
    """A list whose entries are encoded as they come."""

    def __init__(self) -> None:
        self._blocks = [bytearray()]
        self._separator = b""

    def append(self, entry: object) -> int:
        """Returns how many bytes that took."""
        if len(self._blocks[-1]) >= limits.REPLY_PIECE_BYTES:
            self._blocks.append(bytearray())
        encoded, self._separator = self._separator + encode(entry), b","
        self._blocks[-1] += encoded
        return len(encoded)

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        yield from map(bytes, self._blocks)
        yield b"]"


def json_pieces(value: object) -> Iterator[bytes]:
    """An iterator stands for a list whose entries are made one by one."""
    if isinstance(value, EncodedList):
        yield from value.pieces()
    elif isinstance(value, dict):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"", encode(key))
            yield from json_pieces(member)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, entry in enumerate(value):
            yield b"," if index else b""
            yield from json_pieces(entry)
        yield b"]"
    else:
        yield encode(value)
