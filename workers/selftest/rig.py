"""What one process of the selftest keeps from case to case: its kernels and its peers."""

import os
import sys
from functools import cached_property
from pathlib import Path

import torch
from msgspec.structs import replace

from tf_actor.protocol.messages.to_worker import Load
from tf_actor.protocol.system.process import is_interpreting
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.link import LostPeer
from tf_actor.workers.meeting import join_peers
from tf_actor.workers.peers import Peers
from tf_actor.workers.runner import Runner
from tf_actor.workers.selftest.cases import CASES, Case, Size
from tf_actor.workers.selftest.messages import CANNOT_MEET, Setup
from tf_actor.workers.selftest.scripts import FULL, SHORT, load_for, start_runner

_THREADS = 2  # the fewest that share out work


class Rig:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.folder, self.device = setup, Path(setup.folder), setup.device
        self._size = Size(short=setup.device == "cuda" and is_interpreting(), ranks=setup.ranks)
        self.scale = SHORT if self._size.short else FULL
        self._peers: Peers | None = None

    @cached_property
    def cpu(self) -> Kernels:
        from tf_actor.workers.kernels.cpu.backend import CpuKernels

        return CpuKernels(_THREADS if self._setup.ranks == 1 else 1)  # spinning threads would hold up a peer

    @cached_property
    def kernels(self) -> Kernels:
        if self._setup.device == "cpu":
            return self.cpu
        from tf_actor.workers.kernels.cuda.backend import CudaKernels, make_executor

        return CudaKernels(make_executor(0 if self._setup.shares_gpu else self._setup.rank, utilization=1))

    def start(self, case: Case, *, divided: bool = False) -> Runner:
        setup, folder = self._setup, case.checkpoint(self.folder, self._size)
        load = load_for(folder, self.scale, device=setup.device, **case.settings)
        if not divided:
            return start_runner(self.kernels, load)
        load = replace(load, ranks=setup.ranks, store=setup.store, enforce_eager=setup.shares_gpu)
        self._peers = self._peers or self._meet(load)
        return start_runner(self.kernels, load, self._peers)

    def _meet(self, load: Load) -> Peers:
        """NCCL refuses ranks that share a GPU, so those talk through the host, which no graph can hold."""
        setup = self._setup
        for case in CASES.values():  # once there is a group, transformers saves nothing but on its rank 0
            case.checkpoint(self.folder, self._size)
        device = torch.device("cpu") if setup.shares_gpu else self.kernels.device
        try:
            return join_peers(load, setup.rank, None, device)
        except LostPeer as error:
            print(f"It cannot reach the other ranks: {error}", file=sys.stderr, flush=True)
            os._exit(CANNOT_MEET)  # an orderly exit could wait for the thread that hangs in NCCL
