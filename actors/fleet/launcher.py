"""What rank 0 needs to start each worker, here or over ssh."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from tf_actor.actors.fleet.ssh import SshSession
from tf_actor.protocol.messages.to_worker import Start
from tf_actor.protocol.settings import Settings
from tf_actor.protocol.system.link import tcp_endpoint
from tf_actor.protocol.system.network import link_environment, local_address_towards
from tf_actor.protocol.system.placement import (
    Placement,
    host_of,
    place_workers,
    ssh_command,
    worker_arguments,
)
from tf_actor.protocol.system.process import ChildProcess, spawn
from tf_actor.protocol.system.secret import new_secret, read_secret

_LOOPBACK = "127.0.0.1"


class Launcher:
    def __init__(
        self,
        settings: Settings,
        runtime_dir: Path,
        run_worker: Callable[[Start], None],
        local_size: int | None = None,
    ) -> None:
        """`local_size` counts this node's workers, if others start some of them."""
        self._cluster, self._run_worker = settings.cluster, run_worker
        self.placements = [
            replace(each, local_size=local_size or each.local_size) for each in place_workers(settings)
        ]
        self.endpoint, self.store_host = f"ipc://{runtime_dir}/workers", _LOOPBACK
        """The other workers reach worker 0 at `store_host`."""
        self.secret: str | None = None
        self._has_agents = any(placement.started_by != "rank 0" for placement in self.placements)
        if self._has_agents:
            self.store_host = local_address_towards(host_of(self._cluster.nodes[0]))
            self.endpoint = tcp_endpoint(self.store_host, self._cluster.control_port)
            by_hand = self._cluster.launch == "manual"
            self.secret = read_secret(settings.server.secret_file, create=True) if by_hand else new_secret()

    def spawn(self, placement: Placement, endpoint: str, life: int) -> ChildProcess:
        has_peers = len(self.placements) > 1
        start = Start(
            endpoint=endpoint,
            secret=self.secret,
            rank=placement.rank,
            life=life,
            local_rank=placement.local_rank,
            local_size=placement.local_size,
            environment=link_environment(self.store_host) if has_peers else {},
            store_host=self.store_host if self._has_agents and placement.rank == 0 else None,
        )
        return spawn(f"worker-{placement.rank}", self._run_worker, start)

    def start_agent(self, placement: Placement, endpoint: str) -> SshSession:
        assert self.secret
        arguments = worker_arguments(placement, self.store_host, int(endpoint.rpartition(":")[2]))
        command = ssh_command(self._cluster, placement.node, arguments)
        return SshSession(f"worker {placement.rank} on {placement.node}", command, self.secret)
