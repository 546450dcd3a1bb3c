"""Printing that needs no heavy import."""

import sys

import msgspec

from tf_actor.protocol.errors import OperatorError


def print_json(result: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(result)).decode())


def report_error(error: OperatorError) -> int:
    """Print the message, and return the exit status."""
    print(f"tf-actor: {error}", file=sys.stderr)
    return 1


def printable(text: str) -> str:
    """Another machine's words must not drive this terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
