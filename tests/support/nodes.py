"""Two nodes on one machine: network namespaces joined by a veth pair, with an sshd in the second."""

import contextlib
import ctypes
import os
import secrets
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support.server import (
    COMMAND,
    SPAWNED,
    is_worker,
    live_processes,
    running_server,
    short_folder,
    wait_for,
)

_PROGRAMS = {
    name: shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    for name in ("ip", "ss", "ssh", "ssh-keygen", "sshd")
}
_INTERFACE = "link0"
_CLONE_NEWNET = 0x40000000
_FORWARDED_VARIABLES = "HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "XDG_CACHE_HOME", "PYTHONPATH"


class NodesUnavailable(Exception):
    pass


def _run(program, *arguments):
    command = [_PROGRAMS[program], *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Node:
    namespace: str
    address: str

    @property
    def _handle(self):
        return Path("/run/netns", self.namespace)

    def ip(self, *arguments):
        return _run("ip", "-n", self.namespace, *arguments)

    def set_link(self, state):
        self.ip("link", "set", "dev", _INTERFACE, state)

    def processes(self):
        """All that run here, but for the test itself."""
        return live_processes(
            lambda process: (
                process.pid != os.getpid() and self._handle.samefile(f"/proc/{process.pid}/ns/net")
            )
        )

    def workers(self):
        return list(filter(is_worker, self.processes()))

    def listening(self):
        """The address and port of each listening TCP socket."""
        with self.entered():
            lines = _run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        ends = (line.split()[3].rpartition(":") for line in lines)
        return [(address, int(port)) for address, _, port in ends]

    @contextlib.contextmanager
    def entered(self):
        """Move this thread here, and with it the sockets and processes that it makes."""
        with Path("/proc/thread-self/ns/net").open() as home, self._handle.open() as here:
            _enter(here)
            try:
                yield
            finally:
                _enter(home)


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@dataclass(frozen=True)
class Nodes:
    head: Node
    remote: Node
    folder: Path
    sshd_pid: int

    def flags(self, before_remote_command=""):
        """For `tf-actor up` on the head."""
        variables = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
        variables |= {"XDG_RUNTIME_DIR": self.folder, "XDG_CONFIG_HOME": self.folder}
        remote = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), COMMAND])
        return (
            *("--nodes", f"{self.head.address},{self.remote.address}"),
            *("--ssh-command", f"ssh -F {self.folder}/ssh_config"),
            *("--remote-command", before_remote_command + remote),
        )

    def processes(self):
        """On either node, but for the listening sshd."""
        return [each for each in self.head.processes() + self.remote.processes() if each.pid != self.sshd_pid]


@contextlib.contextmanager
def two_nodes():
    """The block runs on the head. Raises NodesUnavailable on a machine that cannot make them."""
    if os.geteuid() != 0:
        raise NodesUnavailable("making network namespaces needs root")
    if missing := [name for name, path in _PROGRAMS.items() if not path]:
        raise NodesUnavailable(f"{', '.join(missing)} missing: install iproute2 and OpenSSH")
    with _node("192.0.2.1") as head, _node("192.0.2.2") as remote, short_folder() as folder:
        _join(head, remote)
        with _sshd(remote, folder) as sshd, head.entered():
            yield Nodes(head, remote, folder, sshd.pid)


@contextlib.contextmanager
def serving_spark2(model, *flags, before_remote_command=""):
    """Yields the nodes and the server, or skips the test."""
    with contextlib.ExitStack() as stack:
        try:
            nodes = stack.enter_context(two_nodes())
        except NodesUnavailable as reason:
            pytest.skip(str(reason))
        flags = "--recipe", "spark2", *flags, *nodes.flags(before_remote_command)
        yield nodes, stack.enter_context(running_server(model, *flags, environment=SPAWNED))


@contextlib.contextmanager
def _node(address):
    node = Node(f"tfa-{secrets.token_hex(4)}", address)
    try:
        _run("ip", "netns", "add", node.namespace)
    except subprocess.CalledProcessError as error:
        raise NodesUnavailable(f"cannot make a network namespace: {error.stderr.strip()}") from error
    try:
        yield node
    finally:
        for process in node.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        _run("ip", "netns", "delete", node.namespace)


def _join(head, remote):
    peer = "peer", "name", _INTERFACE, "netns", remote.namespace
    head.ip("link", "add", "name", _INTERFACE, "type", "veth", *peer)
    for node in (head, remote):
        node.ip("address", "add", f"{node.address}/24", "dev", _INTERFACE)
        node.ip("link", "set", "dev", "lo", "up")
        node.set_link("up")


@contextlib.contextmanager
def _sshd(node, folder):
    _configure_ssh(node, folder)
    Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # its empty chroot, which a service manager would make
    with node.entered():
        sshd = subprocess.Popen([_PROGRAMS["sshd"], "-D", "-e", "-f", folder / "sshd_config"])
    try:
        wait_for(node.listening, "sshd to listen")
        yield sshd
    finally:
        sshd.kill()
        sshd.wait()


def _configure_ssh(node, folder):
    for key in ("host_key", "user_key"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known_hosts").write_text(f"{node.address} {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress {node.address}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "AuthenticationMethods publickey\nPermitUserRC no\nStrictModes no\nPidFile none\nLogLevel ERROR\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile none\n"
    )
