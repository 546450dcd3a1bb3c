import multiprocessing
import os
import signal
from subprocess import PIPE, Popen

import pytest

from tf_actor.actors.fleet.ssh import SshSession
from tf_actor.protocol.system.process import ChildProcess, follow_parent, spawn


async def test_ctrl_c_does_not_reach_a_child_that_is_still_importing():
    child = spawn("newborn", follow_parent)
    [process] = [process for process in multiprocessing.active_children() if process.name == "newborn"]
    os.kill(process.pid, signal.SIGINT)
    assert await child.ended() == "exited with status 0"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def waiting_shell(on_sigterm):
    shell = Popen(["sh", "-c", f"trap '{on_sigterm}' TERM; echo; read line"], stdin=PIPE, stdout=PIPE)
    shell.stdout.readline()
    return shell


@pytest.mark.parametrize(
    ("on_sigterm", "how"), [("exit 4", "exited with status 4"), ("", "was killed by SIGKILL")]
)
async def test_a_child_is_killed_only_after_its_grace(on_sigterm, how):
    with waiting_shell(on_sigterm) as shell:
        child = ChildProcess(shell)
        await child.stop(grace_seconds=60 if on_sigterm else 0.05)
        assert (child.is_gone, await child.exited()) == (True, how)


async def test_a_session_that_ends_gives_its_last_words():
    session = SshSession("far", ["sh", "-c", "read line; echo $line; exit 3"], "No way in.")
    assert await session.ended() == "lost its ssh session, which exited with status 3: No way in"
    await session.stop()


async def test_a_fault_in_relaying_a_sessions_output_is_raised(monkeypatch):
    monkeypatch.setattr(SshSession, "_log", lambda *_: 1 / 0)
    session = SshSession("far", ["cat"], "a line")
    with pytest.raises(ZeroDivisionError):
        await session.ended()
    await session.stop()
