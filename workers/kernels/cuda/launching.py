"""Launching a compiled kernel directly, since Triton takes longer to find it than a GPU takes to run a small one."""

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import triton
from torch import Tensor

Grid = tuple[int, ...]
Constants = Mapping[str, object]


@cache
def _constant_places(function: Any) -> tuple[bool, ...]:
    return tuple(parameter.is_constexpr for parameter in triton.JITFunction(function).params)


def variant_of(kernel: Any, arguments: tuple[Any, ...], constants: Constants) -> tuple[Hashable, list[Any]]:
    """Return a key that tells apart all that Triton does, and the arguments with addresses in place of tensors.

    Triton compiles for a pointer's type and alignment, and for whether a whole number is one, aligned or wide.
    """
    key: list[object] = [kernel.fn, *constants.items()]
    values = []
    for value, is_constant in zip(arguments, _constant_places(kernel.fn), strict=False):
        if is_constant:
            key.append(value)
        elif type(value) is int:
            key.append(value == 1 or (value % 16 == 0, value >> 31))
        elif isinstance(value, Tensor):
            dtype, value = value.dtype, value.data_ptr()
            key.append((dtype, value % 16 == 0))
        else:
            key.append(type(value))
        values.append(value)
    return tuple(key), values


class Launcher:
    """A variant's first launch goes through Triton, which compiles it and checks the arguments."""

    def __init__(self, device: int, options: Constants) -> None:
        self._device, self._options = device, options
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._known: dict[Hashable, tuple[Any, tuple[object, ...], tuple[None, ...]]] = {}

    def launch(self, kernel: Any, grid: Grid, arguments: tuple[object, ...], constants: Constants) -> None:
        key, values = variant_of(kernel, arguments, constants)
        if known := self._known.get(key):
            run, handles, unread = known
            run(*(*grid, 1, 1)[:3], self._current_stream(self._device), *handles, *values, *unread)
            return
        compiled = kernel[grid](*arguments, **constants, **self._options)
        no_hooks, unread = (None,) * 3, (None,) * (len(kernel.params) - len(arguments))
        self._known[key] = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks), unread
