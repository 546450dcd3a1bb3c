"""Threads that run a recorded list of operations without returning to Python.

An operation is a kernel and a number of independent items. Each thread works through its own range of
items, which keeps its memory stream sequential, then takes what is left of the others'. A thread that
wakes late or loses its core therefore holds up one item at most.
"""

import contextlib
import queue
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from tf_actor.workers.kernels.cpu.compiler import LONGS, ON_ARM, EntryPoint, Kernel, helper, primitive
from tf_actor.workers.kernels.cpu.simd import I32, I64, Builder, Value, emit_call

SCRATCH_FLOATS = 4 * 1024 * 1024
"""Each thread has this much. Only what a kernel touches becomes resident."""

_MAX_ARGUMENTS = 28
_ADDRESS, _ITEMS, _ARGUMENTS = range(3)
_OPERATION_WORDS = _ARGUMENTS + _MAX_ARGUMENTS
_LINE_WORDS = 8  # each counter has a cache line of its own
_SPINS_BEFORE_YIELDING = 400


@primitive(LONGS(types.int64))
def _pointer(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(types.int64(LONGS, types.int64))
def _fetch_add(builder: Builder, counter: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(types.int64(LONGS))
def _peek(builder: Builder, counter: Value) -> Value:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.void())
def _spin(builder: Builder) -> None:
    if ON_ARM:
        emit_call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield
    else:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void())
def _yield_core(builder: Builder) -> None:
    emit_call(builder, "sched_yield", I32)


@primitive(types.void(LONGS, types.int64, types.int64))
def _call(builder: Builder, operation: Value, item: Value, scratch: Value) -> None:
    """Every kernel is passed all the argument words: the x86-64 and Arm C ABIs let it ignore the spare."""
    words = [builder.load(builder.gep(operation, [I64(index)])) for index in range(_OPERATION_WORDS)]
    arguments = [item, scratch, *words[_ARGUMENTS:]]
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(words[_ADDRESS], signature.as_pointer()), arguments)


@helper
def _take_items(operation: Any, taken: Any, thread: int, threads: int, scratch: int) -> int:
    items, finished = operation[_ITEMS], 0
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = items * owner // threads, items * (owner + 1) // threads
        counter = taken + owner * _LINE_WORDS
        while first + _peek(counter) < end:
            item = first + _fetch_add(counter, 1)
            if item < end:
                _call(operation, item, scratch)
                finished += 1
    return finished


@EntryPoint
def _work(operations: int, count: int, counters: int, thread: int, threads: int, scratch: int) -> None:
    for index in range(count):
        operation = _pointer(operations) + index * _OPERATION_WORDS
        done = _pointer(counters) + index * (threads + 1) * _LINE_WORDS
        finished = _take_items(operation, done + _LINE_WORDS, thread, threads, scratch)
        if finished:
            _fetch_add(done, finished)
        spins = 0
        while _peek(done) < operation[_ITEMS]:
            spins += 1
            if spins < _SPINS_BEFORE_YIELDING:
                _spin()
            else:
                _yield_core()


class Program:
    """Operations in order. It keeps alive the tensors that they point into."""

    def __init__(self) -> None:
        self._operations: list[list[int]] = []
        self._tensors: list[Tensor] = []
        self._table: NDArray[np.int64] | None = None

    def add(self, kernel: Kernel, items: int, *arguments: int | Tensor) -> None:
        assert len(arguments) == kernel.argument_count <= _MAX_ARGUMENTS
        self._tensors += [value for value in arguments if isinstance(value, Tensor)]
        words = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments]
        padding = [0] * (_MAX_ARGUMENTS - len(words))
        self._operations.append([kernel.compiled.address, items, *words, *padding])
        self._table = None

    def table(self) -> NDArray[np.int64]:
        if self._table is None:
            self._table = np.array(self._operations, dtype=np.int64)
        return self._table


_Job = tuple[NDArray[np.int64], NDArray[np.int64]]


class Team:
    """The calling thread and `size - 1` others, which sleep between programs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._scratch = np.empty((size, SCRATCH_FLOATS), dtype=np.float32)
        self._inboxes: list[queue.SimpleQueue[_Job]] = [queue.SimpleQueue() for _ in range(size - 1)]
        self._work = _work.compiled
        for thread, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(target=self._serve, args=(thread, inbox), daemon=True).start()

    def run(self, program: Program) -> None:
        table = program.table()
        # Fresh counters: a thread still inside the last program finds no item left there.
        job = table, np.zeros(len(table) * (self.size + 1) * _LINE_WORDS, dtype=np.int64)
        for inbox in self._inboxes:
            with contextlib.suppress(queue.Empty):
                inbox.get_nowait()  # a program that ended before this thread woke
            inbox.put(job)
        self._join(job, 0)

    def _serve(self, thread: int, inbox: queue.SimpleQueue[_Job]) -> None:
        while True:
            self._join(inbox.get(), thread)

    def _join(self, job: _Job, thread: int) -> None:
        table, counters = job
        scratch = self._scratch.ctypes.data + thread * self._scratch.strides[0]
        aligned = -(-scratch // 64) * 64
        self._work(table.ctypes.data, len(table), counters.ctypes.data, thread, self.size, aligned)
