"""Printing that needs no heavy import."""

import msgspec


def print_json(result: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(result)).decode())


def printable(text: str) -> str:
    """Another machine's words must not drive this terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
