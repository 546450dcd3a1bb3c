"""The result of one check."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "problem"]
    topic: Literal["nodes", "ssh", "model", "devices", "nccl", "memory", "disk", "ports", "access", "link"]
    text: str
    """It stands alone. Unless all is well, it says how to mend the fault. It may quote another machine."""


def describe_size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
