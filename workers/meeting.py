"""How the workers of a group find each other."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from tf_actor.protocol.to_worker import Load
from tf_actor.workers.peers import Peers, losing_peers

_TIMEOUT = timedelta(minutes=30)  # a last resort: rank 0 notices a stuck group long before


def join_peers(load: Load, rank: int, listener: socket.socket | None, device: torch.device) -> Peers:
    if load.ranks == 1:
        return Peers()
    with losing_peers():
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *load.store,
            world_size=load.ranks,
            is_master=listener is not None,
            timeout=_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        on_gpu = device.type == "cuda"
        # Registered buffers would outlive the rehearsal's graphs, and can hang all-gathers of mixed sizes.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=load.ranks,
            timeout=_TIMEOUT,
            device_id=device if on_gpu else None,
        )
    peers = Peers(rank, load.ranks)
    # Connections are made on first use, and a link that cannot carry tensors should fail now.
    peers.gather_columns(
        torch.zeros(1, load.ranks, device=device), [range(at, at + 1) for at in range(load.ranks)]
    )
    return peers
