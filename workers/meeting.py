"""How the workers of a group find each other, and check that tensors pass between them."""

import os
import socket
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from tf_actor.protocol.messages.to_worker import Load
from tf_actor.protocol.system.concurrency import in_daemon_thread
from tf_actor.workers.link import LostPeer
from tf_actor.workers.peers import Peers, losing_peers

_TIMEOUT = timedelta(minutes=30)  # a last resort: rank 0 notices a stuck group long before
_ARRIVALS, _ALL_HERE = "arrivals", "all here"
_LARGE_VALUES = 1 << 21
_LINK_CURE = "Between nodes, check that no firewall blocks them and that --nodes gives the link's addresses."
_GPU_CURE = (
    "Between the GPUs of one machine, the usual cause is the IOMMU or PCIe ACS blocking peer-to-peer copies: "
    "set NCCL_P2P_DISABLE=1, or turn those off. NCCL_DEBUG=INFO shows more."
)


def join_peers(load: Load, rank: int, listener: socket.socket | None, device: torch.device) -> Peers:
    """NCCL can hang where no timeout of its own applies, so this waits for another thread that calls it."""
    if load.ranks == 1:
        return Peers()
    peers, store = Peers(rank, load.ranks), _wait_for_all(load, listener)
    try:
        in_daemon_thread(partial(_connect, peers, store, device)).result(load.connect_seconds)
    except TimeoutError:
        raise LostPeer(
            _explain(f"got no answer within {load.connect_seconds:g} s (see --connect-timeout-s)", device)
        ) from None
    except LostPeer as error:
        raise LostPeer(_explain(f"failed ({error})", device)) from error
    return peers


def _explain(fault: str, device: torch.device) -> str:
    cures = [_GPU_CURE, _LINK_CURE] if device.type == "cuda" else [_LINK_CURE]
    return " ".join([f"the first collective {fault}.", *cures])


def _wait_for_all(load: Load, listener: socket.socket | None) -> "dist.Store":  # type: ignore[name-defined]
    """A rank that is slow to start must not use up the time that the collective is given."""
    with losing_peers():
        store = _open_store(load, listener)
        if store.add(_ARRIVALS, 1) == load.ranks:
            store.set(_ALL_HERE, "")
        store.wait([_ALL_HERE])
    return store


def _open_store(load: Load, listener: socket.socket | None) -> "dist.Store":  # type: ignore[name-defined]
    if isinstance(load.store, str):
        store = dist.FileStore(load.store, load.ranks)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        return store
    return dist.TCPStore(  # type: ignore[attr-defined]
        *load.store,
        world_size=load.ranks,
        is_master=listener is not None,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )


def _connect(peers: Peers, store: "dist.Store", device: torch.device) -> None:  # type: ignore[name-defined]
    on_gpu = device.type == "cuda"
    # Registered buffers would outlive the rehearsal's graphs, and can hang all-gathers of mixed sizes.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    with losing_peers():
        if on_gpu:
            torch.cuda.set_device(device)  # each thread has its own
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=peers.rank,
            world_size=peers.size,
            timeout=_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        for rows in (1, _LARGE_VALUES // peers.size):  # NCCL moves small and large tensors in different ways
            _check_gather(peers, rows, device)


def _check_gather(peers: Peers, rows: int, device: torch.device) -> None:
    """Reading the result waits for the device. A blocked peer-to-peer copy may also lose its data silently."""
    expected = torch.arange(1, 1 + rows * peers.size, dtype=torch.float32, device=device).view(rows, -1)
    gathered = torch.zeros_like(expected)
    gathered[:, peers.rank] = expected[:, peers.rank]
    peers.gather_columns(gathered, [range(rank, rank + 1) for rank in range(peers.size)])
    if wrong := (gathered != expected).any(dim=0).nonzero().flatten().tolist():
        raise LostPeer(f"the values of worker {wrong[0]} arrived changed")
