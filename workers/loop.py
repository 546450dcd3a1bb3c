"""The worker's life: meet the others, load, make pages, then obey messages in order."""

import gc
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_coordinator import Ready
from tf_actor.protocol.messages.to_supervisor import Allocated, Connected, Loaded, Loading
from tf_actor.protocol.messages.to_worker import (
    Abandon,
    Allocate,
    Discard,
    Encode,
    Load,
    Open,
    Prepare,
    Round,
    Slice,
    Start,
    ToWorker,
    Transfer,
)
from tf_actor.protocol.system.originals import check_untouched
from tf_actor.workers.exactness.startup import check_at_start
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.link import WorkerLink
from tf_actor.workers.meeting import join_peers
from tf_actor.workers.resources import usable_cores
from tf_actor.workers.runner import Launched, Runner
from tf_actor.workers.tiers.opening import Opening
from tf_actor.workers.tiers.transfers import Transfers


def serve(link: WorkerLink, start: Start, store: socket.socket | None) -> None:
    torch.set_num_threads(1)  # a second pool of spinning threads would starve the kernels' own
    try:
        runner, transfers, ready = _start(link, start, store)
        gc.freeze()
        link.send(ready)
        obey(link, runner, transfers, reporting=start.rank == 0)  # every rank draws the same tokens
    except RuntimeError as error:
        if "out of memory" not in str(error):  # torch, CUDA and Triton each have their own error for it
            raise
        detail = ". ".join(str(error).partition("\n")[0].split(". ")[:3])
        raise OperatorError(
            "The GPU is out of memory. If the weights do not fit, raise --tp. Otherwise lower "
            f"--gpu-memory-utilization, --max-num-batched-tokens, --parallel or --max-model-len. ({detail})"
        ) from error


def obey(link: WorkerLink, runner: Runner, transfers: Transfers, *, reporting: bool) -> None:
    """While the device is busy, this spins between it and the link, so that neither waits for the other."""
    running: deque[Launched] = deque()
    preparing: dict[int, Sequence[Future[Any]]] = {}

    def report_finished() -> None:
        while running and running[0].end.is_reached():
            finished = running.popleft()
            if reporting:
                link.send(finished.result())
            drawing = {rows.slot for later in running for rows in later.task.groups}
            runner.model.inputs.see_draws({rows.slot for rows in finished.task.groups} - drawing)

    while True:
        report_finished()
        for answer in (*_prepared(preparing), *transfers.finished()):
            link.send(answer)
        if (running or preparing or transfers) and not link.has_message(wait_ms=0 if running else 1):
            continue
        match message := link.receive():
            case Prepare(ticket):
                preparing[ticket] = runner.prepare(message)
            case Round() | Slice() | Encode():
                running.append(runner.launch(message, meanwhile=report_finished))
            case _:
                _obey_at_once(message, runner, transfers)


def _prepared(preparing: dict[int, Sequence[Future[Any]]]) -> Iterator[Ready]:
    """Take out and answer the orders whose work has ended."""
    for ticket in [ticket for ticket, work in preparing.items() if all(map(Future.done, work))]:
        del preparing[ticket]
        yield Ready(ticket)


def _obey_at_once(message: ToWorker, runner: Runner, transfers: Transfers) -> None:
    match message:
        case Open():
            runner.open(message)
        case Discard(slot):
            runner.discard(slot)
        case Abandon():
            transfers.abandon(message)
        case _:
            assert isinstance(message, Transfer), message
            transfers.start(message)


def _start(
    link: WorkerLink, start: Start, store: socket.socket | None
) -> tuple[Runner, Transfers, Allocated]:
    load = link.receive()
    assert isinstance(load, Load)
    load = replace(
        load,
        folder=start.folder or load.folder,
        tables_folder=start.tables_folder or load.tables_folder,
        draft_folder=start.draft_folder or load.draft_folder,
    )
    kernels = _make_kernels(load, start)
    peers = join_peers(load, start.rank, store, kernels.device)
    link.send(Connected())
    tiers = Opening(load, start, kernels)
    runner = Runner(kernels, load, partial(_report_progress, link, "Loading weights"), peers)
    compiling = partial(_report_progress, link, "Compiling kernels")
    compiling(0, 1)
    that_fit = runner.pages_that_fit(compiling)
    check_untouched(load.stamps if start.stamps is None else start.stamps)
    link.send(Loaded(that_fit, runner.drafter_problem))
    allocation = link.receive()
    assert isinstance(allocation, Allocate)
    runner.allocate(allocation.pages)
    runner.warm_up()
    warning = check_at_start(runner, allocation.pages)
    runner.record_rides()
    transfers = tiers.finish([cache.pages for cache in runner.passes.caches])
    return runner, transfers, Allocated(warning, tuple(tiers.storage), tuple(tiers.notes))


def _report_progress(link: WorkerLink, stage: str, done: int, total: int) -> None:
    """Rank 0 gives up on workers that are silent for too long."""
    link.send(Loading(stage, done, total))


def _make_kernels(load: Load, start: Start) -> Kernels:
    if load.device == "cuda":
        from tf_actor.workers.kernels.cuda.backend import CudaKernels, make_executor

        return CudaKernels(make_executor(start.local_rank, load.gpu_memory_utilization))
    from tf_actor.workers.kernels.cpu.backend import CpuKernels

    return CpuKernels(load.threads or max(1, usable_cores() // start.local_size), start.local_size)
