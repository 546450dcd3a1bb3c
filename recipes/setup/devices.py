"""The GPUs of this machine, found without importing torch."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct

from tf_actor.protocol.settings import DeviceName

_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.total,memory.free,name", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 10
_MEBIBYTE = 1 << 20


class Gpu(Struct, frozen=True):
    name: str
    memory: int
    """The bytes that are free."""
    total_memory: int
    unified: bool
    """Whether that memory is the host's, as on a DGX Spark."""


def visible_gpus(environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    gpus = _installed_gpus()
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return list(gpus.values())
    chosen: list[str] = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        named = [
            uuid for index, uuid in enumerate(gpus) if entry == str(index) or uuid.startswith(entry or "?")
        ]
        if len(named) != 1 or named[0] in chosen:
            break  # CUDA too ignores everything from the first entry that it cannot use
        chosen += named
    return [gpus[uuid] for uuid in chosen]


def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        source = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return False
    return re.search(r"""^cuda\b[^=\n]*= *['"]\d""", source, re.MULTILINE) is not None


def resolve_device(name: DeviceName) -> Literal["cpu", "cuda"]:
    if name != "auto":
        return name
    return "cuda" if torch_has_cuda() and visible_gpus() else "cpu"


def device_kind(name: DeviceName) -> str:
    """Devices of one kind give the same bits."""
    return ",".join(sorted({gpu.name for gpu in visible_gpus()})) if name == "cuda" else platform.machine()


def _installed_gpus() -> dict[str, Gpu]:
    """By UUID. A missing or broken driver means none."""
    try:
        listing = subprocess.check_output(
            _QUERY, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_QUERY_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = (line.split(", ", 3) for line in listing.decode(errors="replace").splitlines())
    return {row[0]: _describe_gpu(*row[1:]) for row in rows if len(row) == 4}


def _describe_gpu(total: str, free: str, name: str) -> Gpu:
    if total.isdecimal() and free.isdecimal():
        return Gpu(name, int(free) * _MEBIBYTE, int(total) * _MEBIBYTE, unified=False)
    host = psutil.virtual_memory()  # its `available` is MemAvailable, which counts the page cache as free
    return Gpu(name, host.available, host.total, unified=True)
