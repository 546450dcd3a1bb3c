"""Standing between a model and its kernels for a while, whatever kernels the interface has."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor

from tf_actor.workers.kernels.interface import Kernels

Arguments = dict[str, Any]
Interceptor = Callable[[str, Arguments, Callable[[Arguments], Any]], Any]
"""Takes a kernel's name, its arguments by name, and the function that goes on with some arguments."""


@contextmanager
def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this one object's method go to `wrapper`, which gets the method first."""
    earlier = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if earlier:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)


@contextmanager
def intercepting(kernels: Kernels, interceptor: Interceptor) -> Iterator[None]:
    """It sees the model's own calls, and not those that a kernel or the interceptor makes."""
    is_inside = False

    def intercept(name: str, signature: inspect.Signature, method: Any, *given: Any, **named: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return method(*given, **named)
        bound = signature.bind(*given, **named)

        def proceed(arguments: Arguments) -> Any:
            bound.arguments.update(arguments)
            return method(*bound.args, **bound.kwargs)

        is_inside = True
        try:
            return interceptor(name, dict(bound.arguments), proceed)
        finally:
            is_inside = False

    with ExitStack() as stack:
        for interface, owner in {Kernels: kernels, **kernels.extensions}.items():
            prefix = "" if owner is kernels else f"{inspect.getmodulename(inspect.getfile(interface))}."
            for name, function in inspect.getmembers(interface, inspect.isfunction):
                if not name.startswith("_") and function is not Kernels.run:
                    signature = inspect.signature(partial(function, owner))
                    stack.enter_context(wrapping(owner, name, partial(intercept, prefix + name, signature)))
        yield


def parts_of(arguments: Arguments, opaque: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each argument, then all that it holds, with their paths."""
    for name, value in arguments.items():
        yield name, value
        if isinstance(value, opaque):
            continue
        if is_dataclass(value):
            yield from parts_of(
                {f"{name}.{each.name}": getattr(value, each.name) for each in fields(value)}, opaque
            )
        elif isinstance(value, tuple | list):
            yield from parts_of({f"{name}[{index}]": each for index, each in enumerate(value)}, opaque)


def unwrapped(kernel: str, arguments: Arguments) -> tuple[str, Arguments]:
    """Torch code that runs among the kernels goes by its own name."""
    for function in arguments.values():
        if isinstance(function, partial):
            names = (f"argument {index}" for index in count(1))
            return function.func.__name__, dict(zip(names, function.args, strict=False))
    return kernel, arguments


def shapes_of(arguments: Arguments) -> str:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return ", ".join(f"{name} {list(value.shape)}" for name, value in tensors.items() if value.dim() > 1)
