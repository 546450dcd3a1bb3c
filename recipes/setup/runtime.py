"""The folder that holds this user's sockets. Only its owner can enter it."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO
from urllib.parse import urlsplit

import psutil

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.folders import is_private, remove_spare_folders, socket_path

_PROBE_SECONDS = 5
_LONGEST_FOLDER = 60  # a socket's whole path has room for about 100 bytes


def private_folder() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    if len(os.fsencode(base)) > _LONGEST_FOLDER or not os.access(base, os.W_OK):
        base = "/tmp"
    folder = Path(base) / f"tf-actor-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise OperatorError(f"{folder} must be a folder of yours that nobody else can enter. Remove it.")
    return folder


@contextlib.contextmanager
def server_folder() -> Iterator[Path]:
    """Make a folder for one server's inner sockets. Those of servers that were killed are swept away."""
    for stale in private_folder().glob("run-*"):
        pid = stale.name.removeprefix("run-")
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(stale, ignore_errors=True)
    folder = private_folder() / f"run-{os.getpid()}"
    folder.mkdir(exist_ok=True)
    folder.chmod(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        remove_spare_folders()


def default_admin_endpoint(port: int) -> str:
    return f"ipc://{private_folder()}/admin-{port}"


def running_admin_endpoints() -> list[str]:
    endpoints = (f"ipc://{path}" for path in sorted(private_folder().glob("admin-*")))
    return [endpoint for endpoint in endpoints if is_served(endpoint)]


def is_served(endpoint: str) -> bool:
    """Whether something listens at an ipc:// or tcp:// endpoint."""
    try:
        if path := socket_path(endpoint):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(str(path))
        else:
            address = urlsplit(endpoint)
            socket.create_connection((address.hostname, address.port or 0), _PROBE_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def claim_socket_path(endpoint: str) -> Path:
    """ZeroMQ would silently replace whatever is at the path, be it a file or another server's socket."""
    path = socket_path(endpoint)
    if path is None or str(path).startswith("@"):
        raise OperatorError(f"The admin socket must be ipc://PATH or tcp://ADDRESS:PORT, not {endpoint}.")
    if path.exists() and not path.is_socket():
        raise OperatorError(f"{path} exists and is not a socket. Choose another --admin.")
    if is_served(endpoint):
        raise OperatorError(f"Another server has the admin socket {endpoint}. Choose another --admin.")
    return path


@contextlib.contextmanager
def sole_agent(name: str) -> Iterator[None]:
    """Kill the agent that last had this name, if it still runs: one that is stopped cannot end by itself."""
    with (private_folder() / f"agent-{name}").open("a+") as record:
        # The lock ends with its process, so the id in a locked record is never a reused one.
        while not _try_to_lock(record):
            record.seek(0)
            with contextlib.suppress(ValueError, ProcessLookupError):
                os.kill(int(record.read()), signal.SIGKILL)
            time.sleep(0.05)
        record.truncate(0)
        print(os.getpid(), file=record, flush=True)
        try:
            yield
        finally:
            record.truncate(0)


def _try_to_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
