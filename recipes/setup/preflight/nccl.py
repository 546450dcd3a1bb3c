"""Whether a node's NCCL is one that is known to hang there."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

from tf_actor.recipes.setup.preflight.findings import Finding

Version = tuple[int, int, int]

_LIBRARY = "libnccl.so.2"
_OLDEST_ON_ARM = 2, 29, 3  # earlier ones mishandle a compare-and-swap that can fail on Arm alone


def nccl_version() -> Version | None:
    """Ask the library that torch would load: a preloaded one, else its wheel's, else the system's."""
    in_wheels = (Path(folder, "nvidia/nccl/lib", _LIBRARY) for folder in sys.path)
    for library in (None, *map(str, in_wheels), _LIBRARY):
        code = ctypes.c_int()
        try:
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(code))
        except (OSError, AttributeError):
            continue
        return code.value // 10_000, code.value // 100 % 100, code.value % 100
    return None


def check_nccl(node: str, version: Version | None) -> Iterator[Finding]:
    """This matters only on an Arm node that runs one of several ranks."""
    oldest = _spelt(_OLDEST_ON_ARM)
    if version is None:
        text = f"NCCL's version on {node} is unknown, as {_LIBRARY} was not found."
        yield Finding("warning", "nccl", f"{text} On aarch64, those before {oldest} can hang.")
    elif version < _OLDEST_ON_ARM:
        fault = f"{node} has NCCL {_spelt(version)}, which can hang on aarch64. {oldest} or later is needed"
        cure = f"run `pip install 'nvidia-nccl-cu13>={oldest}'` there (cu12 for CUDA 12), or use a newer container"
        yield Finding("problem", "nccl", f"{fault}: {cure}.")
    else:
        yield Finding("ok", "nccl", f"On {node}: NCCL {_spelt(version)}.")


def _spelt(version: Version) -> str:
    return ".".join(map(str, version))
