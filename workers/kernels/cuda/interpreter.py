"""Running the Triton kernels on a CPU, which checks their logic but not a GPU's bits.

Triton's interpreter is mended here where it departs from a GPU: it truncates to bfloat16, multiplies that
type's bits as whole numbers, rounds a fused multiply-add twice, and runs no assembly.
"""

import dataclasses
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from tf_actor.workers.kernels.cuda.codes import PAIRS_FMA
from tf_actor.workers.kernels.cuda.executors import Executor, Step
from tf_actor.workers.kernels.cuda.tiles import AWAIT_PRODUCTS
from tf_actor.workers.kernels.cuda.trellis import BYTE_SUM, BYTE_SUM_START
from tf_actor.workers.resources import available_memory

_PRODUCT_DEPTH = 16


class Interpreter(Executor):
    """Replays a recording's launches with the very same arguments, as a graph would."""

    device = torch.device("cpu")
    compiles = False

    def __init__(self, processors: int = 2) -> None:
        """`processors` decides how finely work is split, as a GPU's would."""
        self.processors = processors
        self._recording: list[Step] | None = None
        _mend_arithmetic()
        _drop_needless_work()
        _mend_loop_bounds()

    def free_bytes(self) -> int:
        return available_memory() // 4

    def enqueue(self, step: Step) -> None:
        if self._recording is not None:
            self._recording.append(step)
            return
        with np.errstate(all="ignore"):  # a GPU does not warn of overflow in lanes that are masked anyway
            step()

    def record(self, calls: Step) -> Step:
        steps = self._recording = []
        calls()
        self._recording = None

        def replay() -> None:
            for step in steps:
                self.enqueue(step)

        return replay


def _values(handle: Any) -> NDArray[Any]:
    data: NDArray[Any] = handle.data
    return (data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else data


def _as_bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Rounds to the nearest, with ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _byte_sum(word: NDArray[np.uint32]) -> Any:
    return sum((word >> shift & 255 for shift in range(0, 32, 8)), np.uint32(BYTE_SUM_START))


def _pairs_fma(*words: NDArray[np.uint32]) -> Any:
    a, b, c = (np.stack([word << 16, word >> 16 << 16]).view(np.float32).astype(np.float64) for word in words)
    low, high = _as_bfloat16(a * b + c).astype(np.uint32)
    return high << 16 | low


@cache
def _mend_arithmetic() -> None:
    builder = interpreter.InterpreterBuilder
    plain_cast = builder.cast_impl

    def cast(self: object, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return interpreter.TensorHandle(_as_bfloat16(_values(source)), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(_values(source), tl.float32)
        return plain_cast(self, source, target)

    def dot(self: object, a: Any, b: Any, total: Any, *_options: object) -> Any:
        """Sixteen inputs at a time, as tensor cores go. In float32, NumPy might round a row by its place."""
        left, right, sums = _values(a).astype(np.float64), _values(b).astype(np.float64), total.data
        for first in range(0, len(right), _PRODUCT_DEPTH):
            inputs = slice(first, first + _PRODUCT_DEPTH)
            sums = sums + (left[:, inputs] @ right[inputs]).astype(sums.dtype)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    def fma(self: object, a: Any, b: Any, c: Any) -> Any:
        exact = a.data.astype(np.float64) * b.data + c.data
        return interpreter.TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)

    def assemble(self: object, text: str, _constraints: str, words: list[Any], *_options: object) -> Any:
        if text == AWAIT_PRODUCTS:  # Triton sees a machine's GPU even while it interprets.
            return SimpleNamespace(get_result=lambda _: None)
        assert text in (BYTE_SUM, PAIRS_FMA)
        total = _byte_sum(words[0].data) if text == BYTE_SUM else _pairs_fma(*(word.data for word in words))
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(total, tl.uint32))

    builder.cast_impl, builder.create_dot = cast, dot
    builder.create_fma, builder.create_inline_asm = fma, assemble


@cache
def _drop_needless_work() -> None:
    """Two costs have no effect on results, and make up two thirds of the interpreter's time.

    They are the checks for overflow, and patching Triton's language anew at each call of a helper.
    """
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    call, run = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def call_without_patching_again(self: Any, *arguments: object, **keywords: object) -> Any:
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **keywords)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    def run_afresh(self: Any, *arguments: object, **keywords: object) -> Any:
        patched.clear()
        return run(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_without_patching_again
    interpreter.GridExecutor.__call__ = run_afresh


@cache
def _mend_loop_bounds() -> None:
    """Triton 3.6 passes an array of one value to `int`, which recent NumPy refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
