"""How Python becomes machine code here: primitives in LLVM IR, helpers and kernels in Numba.

Nothing is compiled with fast-math, so LLVM neither reorders nor fuses what the source spells out.
"""

import hashlib
import inspect
import os
import pickle
import platform
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import binding
from numba import types
from numba.core import codegen
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

ON_ARM = platform.machine() in ("aarch64", "arm64")

Function = TypeVar("Function", bound=Callable[..., Any])

# What a kernel's annotations may say. Adding to a pointer moves it by whole elements.
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Halves: TypeAlias = Annotated[Any, types.CPointer(types.uint16)]
Ints: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Longs: TypeAlias = Annotated[Any, types.CPointer(types.int64)]

FLOATS, HALVES, INTS, LONGS = (alias.__metadata__[0] for alias in (Floats, Halves, Ints, Longs))


CPU_FEATURES: str = numba.config.CPU_FEATURES or codegen.get_host_cpu_features()
CPU_NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()

KERNEL_SOURCES = (
    *("workers/kernels/cpu/*.py", "workers/kernels/*.py"),
    *("workers/formats/quantised.py", "workers/formats/trellis.py", "protocol/messages/generation.py"),
    *("protocol/pages.py", "protocol/families/formats.py", "protocol/families/deepseek/shape.py"),
    "protocol/families/delta.py",
)
"""These hold the kernels, and the constants that are compiled into them."""


def _cache_folder() -> Path:
    """Each processor has a folder for each version of these sources.

    Numba itself misses changes to what a kernel calls, and numbers each processor's files without a lock.
    """
    sources = sorted(path for pattern in KERNEL_SOURCES for path in Path(__file__).parents[3].glob(pattern))
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in sources) + (CPU_NAME + CPU_FEATURES).encode()
    )
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "tf-actor" / "kernels" / digest.hexdigest()[:16]


def _open_cache() -> bool:
    """Whether the cache is usable. If not, Numba must not pick a folder itself: its code would go stale."""
    try:
        folder = _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return False
    numba.config.CACHE_DIR = str(folder)
    return True


_CACHING = _open_cache()


def _compile(decorator: Any, signature: Any, function: Callable[..., None], **options: bool) -> Any:
    """Use the disk cache if it works. A full disk or a damaged file costs only time."""
    try:
        return decorator(signature, cache=_CACHING, error_model="numpy", **options)(function)
    except (OSError, EOFError, pickle.UnpicklingError):
        return decorator(signature, error_model="numpy", **options)(function)


def primitive(signature: Any, operator: Any = None) -> Callable[[Any], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from compiled code, by its name or as `operator`."""

    def register(emit: Any) -> Callable[..., Any]:
        key = operator or emit
        template = type("Primitive", (ConcreteTemplate,), {"key": key, "cases": [signature]})
        infer_global(key, types.Function(template))

        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        lower_builtin(key, *signature.args)(lower)
        return cast(Callable[..., Any], emit)

    return register


def helper(function: Function) -> Function:
    """A function that kernels call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


class EntryPoint:
    """A function of integers that Python calls, and that runs without the GIL."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @cached_property
    def compiled(self) -> Any:
        integers = [types.int64] * len(inspect.signature(self._function).parameters)
        return _compile(numba.njit, types.void(*integers), self._function, nogil=True)


class Kernel:
    """A function `(item, scratch, *arguments)` that does one item of an operation, on any thread.

    Arguments are integers and pointers. `scratch` is the calling thread's own.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._types = [
            types.int64 if parameter.annotation is int else parameter.annotation.__metadata__[0]
            for parameter in parameters
        ]
        self.argument_count = len(self._types) - 2

    @classmethod
    def variant(cls, function: Callable[..., None], name: str, constants: dict[str, Any]) -> "Kernel":
        """The function with other values for some global names. Numba's cache tells variants apart by `name`."""
        copy = FunctionType(function.__code__, function.__globals__ | constants)
        copy.__annotations__, copy.__qualname__ = function.__annotations__, f"{function.__name__}_{name}"
        return cls(copy)

    @cached_property
    def compiled(self) -> Any:
        return _compile(numba.cfunc, types.void(*self._types), self._function)
