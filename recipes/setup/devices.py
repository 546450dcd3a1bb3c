"""The GPUs of this machine, found without importing torch."""

import os
import platform
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil
import pynvml
from msgspec import Struct

from tf_actor.protocol.settings import DeviceName
from tf_actor.protocol.system.concurrency import in_daemon_thread

_DRIVER_SECONDS = 10


class Gpu(Struct, frozen=True):
    name: str
    memory: int
    """Counts the bytes that are free."""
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
    """Return them by UUID. A driver that is missing, broken or hung means that there are none."""
    try:
        return in_daemon_thread(_ask_driver).result(_DRIVER_SECONDS)
    except (pynvml.NVMLError, TimeoutError):
        return {}


def _ask_driver() -> dict[str, Gpu]:
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {pynvml.nvmlDeviceGetUUID(handle): _describe_gpu(handle) for handle in handles}
    finally:
        pynvml.nvmlShutdown()


def _describe_gpu(handle: Any) -> Gpu:
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:  # a DGX Spark has none of its own, and a MIG instance may not see its GPU's
        host = psutil.virtual_memory()  # its `available` is MemAvailable, which counts the page cache as free
        return Gpu(name, host.available, host.total, unified=True)
    return Gpu(name, memory.free, memory.total, unified=False)
