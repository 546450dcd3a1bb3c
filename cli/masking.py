"""Hides keys that were given as flags from the system's list of processes."""

import contextlib
import ctypes
import os
from collections.abc import Collection
from pathlib import Path

_ARG_START_FIELD = 45  # of /proc/self/stat, counted from the one after the command's name


def mask_arguments(secrets: Collection[str]) -> None:
    """Overwrite them where `ps` reads them. Python has its own copy. Without Linux's /proc, nothing happens."""
    hidden = {os.fsencode(secret) for secret in secrets if secret}
    if not hidden:
        return
    with contextlib.suppress(OSError, IndexError):
        shown = Path("/proc/self/cmdline").read_bytes()
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START_FIELD])
        if start and ctypes.string_at(start, len(shown)) == shown:
            masked = b"\0".join(_mask(argument, hidden) for argument in shown.split(b"\0"))
            ctypes.memmove(start, masked, len(shown))


def _mask(argument: bytes, hidden: set[bytes]) -> bytes:
    if argument in hidden:
        return b"*" * len(argument)
    flag, sign, value = argument.partition(b"=")
    return flag + sign + b"*" * len(value) if value in hidden else argument
