"""Where each worker runs, and the commands that start those on other nodes."""

import shlex
import sys
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.sharding import split
from tf_actor.protocol.settings import ClusterSettings, Settings

# Never ask for a password, and notice a dead link by ourselves.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "ServerAliveInterval=2", "ServerAliveCountMax=3")


class Placement(Struct, frozen=True):
    rank: int
    started_by: Literal["rank 0", "ssh", "hand"]
    node: str
    """This is the name that the operator gave it, if any."""
    local_rank: int
    local_size: int


def place_workers(settings: Settings) -> list[Placement]:
    cluster, ranks = settings.cluster, settings.workers.tp
    _check_nodes(cluster, ranks)
    if cluster.launch == "manual":
        first = Placement(0, "rank 0", cluster.nodes[0], 0, 1)
        return [first, *(Placement(rank, "hand", "", 0, 1) for rank in range(1, ranks))]
    nodes = cluster.nodes or ("",)
    return [
        Placement(rank, "ssh" if index else "rank 0", nodes[index], rank - share.start, len(share))
        for index, share in enumerate(split(ranks, len(nodes)))
        for rank in share
    ]


def _check_nodes(cluster: ClusterSettings, ranks: int) -> None:
    example = (
        "Give --nodes HEAD,WORKER or set TF_ACTOR_NODES, with this machine's address on their link first."
    )
    if cluster.launch == "manual":
        if not cluster.nodes:
            raise OperatorError("--launch manual needs --nodes with the address that the workers will join.")
    elif cluster.node_count and max(1, len(cluster.nodes)) != cluster.node_count:
        named = len(cluster.nodes) or "none"
        raise OperatorError(
            f"This recipe needs {cluster.node_count} nodes, and --nodes names {named}. {example}"
        )
    elif len(cluster.nodes) > ranks:
        raise OperatorError(f"--nodes names {len(cluster.nodes)} nodes, but --tp {ranks} needs only {ranks}.")


def host_of(node: str) -> str:
    return node.rpartition("@")[2]


def ssh_command(cluster: ClusterSettings, node: str, arguments: Sequence[str]) -> list[str]:
    """Runs `tf-actor ARGUMENTS` on a node. The operator's own options come first, so they win."""
    try:
        ssh = shlex.split(cluster.ssh_command)
    except ValueError as error:
        raise OperatorError(f"--ssh-command cannot be split into words: {error}.") from error
    program = cluster.remote_command or shlex.join([sys.executable, "-m", "tf_actor.cli"])
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    return [*ssh, *options, "-T", "--", node, f"{program} {shlex.join(arguments)}"]


def worker_arguments(placement: Placement, head: str, control_port: int) -> list[str]:
    """Return the arguments of the `tf-actor` command that joins as this rank. The secret is never among them."""
    arguments = ["worker", "--rank", str(placement.rank), "--head", head, "--control-port", str(control_port)]
    if placement.started_by == "hand":
        return arguments
    local = ["--local-rank", str(placement.local_rank), "--local-size", str(placement.local_size)]
    return [*arguments, *local, "--attached"]
