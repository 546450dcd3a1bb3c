"""Whether the ports that rank 0 will listen on are free."""

import errno
import socket
from collections.abc import Iterator

from tf_actor.protocol.settings import Settings
from tf_actor.recipes.setup.preflight.findings import Finding


def check_ports(settings: Settings, head: str | None) -> Iterator[Finding]:
    server, control_port = settings.server, settings.cluster.control_port
    yield _check_port(server.host, server.port, "--host", "--port")
    if head and control_port and control_port == server.port:
        yield Finding("problem", "ports", f"--port and --control-port are both {control_port}. Change one.")
    elif head:
        yield _check_port(head, control_port, "--nodes", "--control-port")


def _check_port(host: str, port: int, host_flag: str, port_flag: str) -> Finding:
    try:
        _try_binding(host, port)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            reason = f"the port is in use. Stop the program that holds it, or choose another with {port_flag}"
        else:
            reason = f"{error}. Check {host_flag} and {port_flag}"
        return Finding("problem", "ports", f"Cannot listen on {host}:{port}: {reason}.")
    return Finding("ok", "ports", f"{host}:{port} is free." if port else f"{host} has a free port.")


def _try_binding(host: str, port: int) -> None:
    """Bind as asyncio does: on every address of the host, passing over those that this machine lacks."""
    lacking: list[OSError] = []
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
            lacking.append(error)
    if len(lacking) == len(addresses):
        raise lacking[0]
