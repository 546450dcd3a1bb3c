"""Where Triton kernels run: on a GPU, or without one in `interpreter`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil
import torch
import triton
from torch import Tensor

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.gpu_memory import usable_bytes
from tf_actor.workers.kernels.cuda.launching import Grid, Launcher
from tf_actor.workers.kernels.host import Host, Mark
from tf_actor.workers.resources import available_memory

Step = Callable[[], None]

WARP_GROUP_GENERATIONS = 9, 10, 11
_OPTIONS = {"enable_fp_fusion": False}
_SMALL_BLOCKS, _LARGEST_SMALL_POWER, _LARGE_BLOCKS = 128, 12, 8


class Executor(Host):
    device: torch.device
    dtype = torch.bfloat16
    name = "no GPU"
    processors: int
    has_warp_groups = False
    """Whether its tensor cores take a tile from four warps together, as Hopper's do."""
    compiles = True
    is_unified = False

    @abstractmethod
    def free_bytes(self) -> int: ...

    def lasting(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Room for a weight."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def enqueue(self, step: Step) -> None:
        """Run a launch or other torch code in order, or add it to the recording being made."""

    def launch(self, kernel: Any, grid: Grid, *arguments: object, **constants: object) -> None:
        self.enqueue(partial(kernel[grid], *arguments, **constants, **_OPTIONS))

    @abstractmethod
    def record(self, calls: Step) -> Step:
        """Note what `calls` enqueues, without running it. The result replays that."""

    def release_recordings(self) -> None:
        """No recording made so far will be replayed again."""


class _Event(Mark):
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        self._event.record()

    def is_reached(self) -> bool:
        return bool(self._event.query())  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: Mark) -> float:
        assert isinstance(earlier, _Event)
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def _start_triton() -> None:
    """It builds a C helper on first use. Better to fail at that before the weights are loaded."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise OperatorError(
            f"Triton cannot start. It needs gcc and Python's headers (python3-dev): {reason}"
        ) from error


class Gpu(Executor):
    """All tasks go to one stream, so a task is queued behind the last one without waiting for it."""

    def __init__(self, index: int, utilization: float | None) -> None:
        """`index` counts among the devices that CUDA_VISIBLE_DEVICES leaves."""
        if index >= (count := torch.cuda.device_count()):
            raise OperatorError(f"It needs GPU {index} of its node, but torch sees {count} there.")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._properties = torch.cuda.get_device_properties(self.device)
        if self._properties.major < 8:
            raise OperatorError(
                f"{self._properties.name} has no bfloat16 tensor cores. sm_80 or later is needed."
            )
        _start_triton()
        self.has_warp_groups = self._properties.major in WARP_GROUP_GENERATIONS
        self.processors = self._properties.multi_processor_count
        self.is_unified = bool(self._properties.is_integrated)
        self._utilization = utilization
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._launcher = Launcher(index, _OPTIONS)
        # torch hands the streams of the usual priority to collectives and captures too.
        self._aside = torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]
        self.name = f"{self._properties.name}, CUDA {torch.version.cuda}"

    def free_bytes(self) -> int:
        """What the allocator keeps for reuse stays counted as taken: tasks will need it again."""
        if self.is_unified:  # CUDA's own figure leaves out the page cache, which gives way
            free, total = available_memory(), psutil.virtual_memory().total
        else:
            free, total = torch.cuda.mem_get_info(self.device)
        return usable_bytes(free, total, self._utilization, unified=self.is_unified)

    def lasting(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Cut from a larger block that loading has left free, a weight would keep all of that block from the cache."""
        torch.cuda.empty_cache()
        return super().lasting(shape, dtype)

    def enqueue(self, step: Step) -> None:
        step()

    def launch(self, kernel: Any, grid: Grid, *arguments: object, **constants: object) -> None:
        self._launcher.launch(kernel, grid, arguments, constants)

    def record(self, calls: Step) -> Step:
        """Graphs may share a pool in any order here, since none keeps a result in it."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which a capture in the default mode forbids.
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            calls()
        return graph.replay

    def release_recordings(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graph_pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def reserve_staging(self, largest_bytes: int) -> None:
        """torch keeps freed pinned blocks by powers of two. Pinning a new one may wait for the device."""
        blocks = [
            torch.empty(1 << power, dtype=torch.uint8, pin_memory=True)
            for power in range(largest_bytes.bit_length() + 1)
            for _ in range(_SMALL_BLOCKS if power <= _LARGEST_SMALL_POWER else _LARGE_BLOCKS)
        ]
        del blocks

    def upload(self, target: Tensor, source: Tensor) -> None:
        # torch keeps pinned blocks for reuse, and hands one out again only when its copy has run.
        target.copy_(source.to(target.dtype).pin_memory(), non_blocking=True)

    def download(self, source: Tensor) -> Tensor:
        return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source, non_blocking=True)

    def copy_aside(self, target: Tensor, source: Tensor) -> None:
        torch.cuda.set_device(self.device)  # A new thread starts on GPU 0, and would take memory there.
        with torch.cuda.stream(self._aside):
            target.copy_(source)  # This waits for its own stream alone.

    def mark(self) -> Mark:
        return _Event()
