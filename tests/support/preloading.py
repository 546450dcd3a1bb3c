"""Forks a server's workers and preparers from processes that have already imported their libraries.

Importing torch and transformers takes most of a small server's start. A forked child gets the descriptors and the
environment that a spawned one would, and then runs the same code. But it is outside its server's process tree,
session and network namespace, so the tests of those spawn their children as the product does.
"""

import contextlib
import fcntl
import gc
import json
import os
import select
import socket
import subprocess
import sys
from multiprocessing import context, popen_spawn_posix, util
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]

_MESSAGE_BYTES = 1 << 17
_MOST_DESCRIPTORS = 16


def name_in_session(session):
    """A forked child cannot join its server's session, so it takes a process name that says which that is."""
    return f"of-{session}"


def set_process_name(name):
    Path("/proc/self/comm").write_text(name)


# The tests' side.


class ForkServers(contextlib.ExitStack):
    """There is one for each kind of child, "worker" and "preparer". Each starts when it is first needed."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def path_for(self, kind):
        path = self._folder / kind
        if not path.exists():
            command, pipe = (sys.executable, "-m", __name__, kind, path), subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, start_new_session=True)
            self.enter_context(process)  # it ends with its standard input
            assert process.stdout.readline(), f"the {kind}s' fork server did not start"
        return str(path)


# The side of the server under test.


def fork_children_from(paths):
    """`paths` has the socket of a fork server for each kind of child that is not to be spawned."""

    def start(process):
        path = paths.get(process.name.partition("-")[0])
        return _ForkedPopen(process, path) if path else popen_spawn_posix.Popen(process)

    context.SpawnProcess._Popen = staticmethod(start)


class _ForkedPopen(popen_spawn_posix.Popen):
    def __init__(self, process, path):
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(path)
        with mock.patch.object(util, "spawnv_passfds", self._ask_for_a_fork):
            super().__init__(process)
        util.Finalize(self, self._connection.close)

    def _ask_for_a_fork(self, _python, command, descriptors):
        descriptors = [0, 1, 2, *descriptors]
        request = {
            "arguments": command[command.index("-c") + 1 :],
            "descriptors": descriptors,
            "environment": dict(os.environ),
            "session": os.getsid(0),
        }
        socket.send_fds(self._connection, [json.dumps(request).encode()], descriptors)
        return int(self._connection.recv(_MESSAGE_BYTES))

    def poll(self, flag=os.WNOHANG):
        """It only peeks at the status, because two threads may be waiting for it."""
        if self.returncode is None:
            with contextlib.suppress(BlockingIOError):
                waiting = socket.MSG_DONTWAIT if flag == os.WNOHANG else 0
                self.returncode = int(self._connection.recv(_MESSAGE_BYTES, socket.MSG_PEEK | waiting))
        return self.returncode


# The fork server's side.


def _preload(kind):
    gc.disable()
    import tf_actor.cli.main

    if kind == "worker":
        import tf_actor.workers.loop
        from tf_actor.workers.kernels.cpu.backend import CpuKernels

        CpuKernels(threads=1)  # Numba sets itself up with the first kernel
    else:
        from tf_actor.actors.preparer.main import _keep_libraries_light

        _keep_libraries_light()
        import tf_actor.actors.preparer.preparer  # noqa: F401
    gc.freeze()
    gc.enable()


def _accept_in_forks(path):
    """Each connection gets a process of its own, in which this returns it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        print("listening", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                return connection
            connection.close()
            os.waitpid(-1, os.WNOHANG)
    os._exit(0)


def _report_on(child, connection):
    """Like a real child, it keeps its pid for as long as the server may still signal it."""
    with contextlib.suppress(OSError):  # the server may have been killed
        connection.send(b"%d" % child)
        end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        connection.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        connection.recv(1)
    os.waitpid(child, 0)


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _start_child(connection):
    message, descriptors, *_ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
    request = json.loads(message)
    if child := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _report_on(child, connection)
        os._exit(0)
    set_process_name(name_in_session(request["session"]))
    connection.close()
    _renumber(descriptors, request["descriptors"])
    os.environ.clear()
    os.environ.update(request["environment"])
    code, *sys.argv[1:] = request["arguments"]
    exec(code, {})


if __name__ == "__main__":
    _preload(sys.argv[1])
    _start_child(_accept_in_forks(sys.argv[2]))
